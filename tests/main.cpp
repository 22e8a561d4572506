#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest.h>
#include <mantissa.h>

#include <cstdio>
#include <cstring>

namespace {

/// Ends the run with one line of counts, which tests/run adds up.
struct Summary : doctest::ConsoleReporter {
  using ConsoleReporter::ConsoleReporter;
  int skipped = 0;
  void test_run_start() override {}
  void test_case_skipped(const doctest::TestCaseData& test) override { skipped += test.m_skip ? 1 : 0; }
  void test_run_end(const doctest::TestRunStats& stats) override {
    s << stats.numTestCasesPassingFilters - stats.numTestCasesFailed << " passed, " << stats.numTestCasesFailed
      << " failed, " << skipped << " skipped\n";
  }
};

}  // namespace

DOCTEST_REGISTER_REPORTER("summary", 1, Summary);

int main(int argc, char** argv) {
  try {
    const std::string isa = mantissa::cpu_isa();
    if (argc == 2 && std::strcmp(argv[1], "--isa") == 0) return std::puts(isa.c_str()) < 0;
  } catch (const mantissa::Error& error) {
    std::puts(error.what());
    return 77;
  }
  doctest::Context context;
  context.setOption("reporters", "summary");
  context.applyCommandLine(argc, argv);
  return context.run();
}
