// Each file in cases/TARGET is a regression case for a crash or a sanitizer report.
#include <gtest/gtest.h>

#include "core/io/files.h"
#include "test/fuzz/targets.h"

namespace ortt::fuzz {
namespace {

TEST(Fuzz, EachCaseIsUsedOrRefusedWithAnError) {
  int count = 0;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(ORTT_TEST_FOLDER "/fuzz/cases")) {
    if (entry.is_directory()) continue;
    EXPECT_NO_THROW(Try(entry.path().parent_path().filename(), ReadFile(entry))) << entry.path();
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace ortt::fuzz
