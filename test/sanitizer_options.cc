// The defaults of a sanitized test or fuzzer.

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
// Containers cross into libraries that were built without the sanitizer's marks on them. The
// fuzzer's operator new is malloc.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "detect_container_overflow=0:alloc_dealloc_mismatch=0:handle_abort=1:quarantine_size_mb="
         "32:malloc_context_size=8";
}

extern "C" [[gnu::visibility("default")]] const char* __ubsan_default_options() {
  return "print_stacktrace=1";
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
