#include "command/progress.h"

#include <unistd.h>

#include <cstdio>

#include "core/base/error.h"

namespace ortt::command {
namespace {

constexpr const char* kClearLine = "\r\033[K";

}  // namespace

ProgressBar::ProgressBar(std::string title, int64_t total, bool is_wanted)
    : title_(std::move(title)), total_(total), is_shown_(is_wanted && isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (is_shown_) std::fputs(kClearLine, stderr);
}

void ProgressBar::Advance(int64_t done, int64_t rows, double loss) {
  constexpr int64_t kWidth = 20;
  rows_ += rows;
  if (!is_shown_ || Clock::now() - drawn_ < std::chrono::milliseconds(100)) return;
  drawn_ = Clock::now();
  const std::string line = Format("{}{} [{:<{}}] {}/{}  loss {:.4g}  {:.0f} rows/s", kClearLine,
                                  title_, std::string(kWidth * done / total_, '='), kWidth, done,
                                  total_, loss, rows_per_second());
  std::fputs(line.c_str(), stderr);
}

double ProgressBar::rows_per_second() const {
  return static_cast<double>(rows_) / std::chrono::duration<double>(Clock::now() - start_).count();
}

}  // namespace ortt::command
