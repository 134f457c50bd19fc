// The defaults of a sanitized test or fuzzer.

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
// Two checks are off: containers are passed to libraries built without the sanitizer's annotations,
// and the fuzzer's operator new is implemented with malloc.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "detect_container_overflow=0:alloc_dealloc_mismatch=0:handle_abort=1:quarantine_size_mb="
         "32:malloc_context_size=8";
}

extern "C" [[gnu::visibility("default")]] const char* __ubsan_default_options() {
  return "print_stacktrace=1";
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
