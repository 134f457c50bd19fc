#include "command/results.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/access.h"

namespace ortt::command {
namespace {

Path Resolved(const Path& path) {
  std::error_code error;
  const Path resolved =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return error ? path : resolved;
}

}  // namespace

void CheckResults(const Paths& results, Paths sources) {
  for (const Path& result : results) {
    if (result.empty()) continue;
    const AtomicFile trial(result);
    Paths written = {result};
    if (result.extension() == ".onnx") written.emplace_back(result.string() + ".data");
    for (const Path& file : written) {
      for (const Path& source : sources) {
        ORTT_CHECK(Resolved(file) != Resolved(source),
                   "{} would overwrite a file that this command also uses", file.string());
      }
      sources.push_back(file);
    }
  }
}

Paths SourcesOf(const Subject& subject, const v1::Model& model, const v1::TrainerOptions& options,
                const DataOptions& data) {
  Paths sources = {subject.model, subject.loss};
  for (const v1::Model* loaded : {&model, std::get_if<v1::Model>(&options.loss)}) {
    if (!loaded) continue;
    const std::set<Path>& files = v1::Access::Unwrap(*loaded).onnx().data_files;
    sources.insert(sources.end(), files.begin(), files.end());
  }
  for (const std::string& source : data.sources) sources.push_back(PathOf(source));
  return sources;
}

Claim::Claim(const Path& result) : lock_(Resolved(result).string() + ".ortt-lock") {
  // A process that ends removes its file, possibly between our opening it and our locking it.
  for (struct stat status{}; status.st_nlink == 0;) {
    if (descriptor_ >= 0) close(descriptor_);
    descriptor_ = open(lock_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    ORTT_CHECK(descriptor_ >= 0, "{}: cannot be written: {}", lock_.string(),
               std::generic_category().message(errno));
    // Other errors come from file systems that have no locks.
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      close(descriptor_);
      Fail("another run is writing {}", result.string());
    }
    if (fstat(descriptor_, &status) != 0) break;
  }
}

Claim::~Claim() {
  unlink(lock_.c_str());
  close(descriptor_);
}

}  // namespace ortt::command
