#include "harness/settings.h"

#include <gtest/gtest.h>

#include "base/errors.h"
#include "harness/process.h"

namespace attnfuzz {
namespace {

TEST(ParseDuration, ReadsWhatPeopleType) {
  for (const auto& [text, seconds] : {std::pair("90", 90.0),
                                      {"1.5s", 1.5},
                                      {"200ms", 0.2},
                                      {"5m", 300},
                                      {"5 min", 300},
                                      {"8H", 28800},
                                      {"1h30m", 5400}}) {
    EXPECT_DOUBLE_EQ(ParseDuration(text, "--time"), seconds) << text;
  }
  for (const char* text : {"", "0", "-5s", "m", "5 fortnights", "1..2s"})
    EXPECT_THROW(ParseDuration(text, "--time"), InputError) << text;
}

TEST(ParseSize, ReadsWhatPeopleType) {
  for (const auto& [text, bytes] : {std::pair("500MB", 500'000'000),
                                    {" 1.5 g ", 1'500'000'000},
                                    {"2MiB", 2 << 20},
                                    {"64Ki", 1 << 16},
                                    {"300k", 300'000},
                                    {"2e6", 2'000'000},
                                    {"1000000B", 1'000'000}}) {
    EXPECT_EQ(ParseSize(text, "--max-db"), bytes) << text;
  }
  for (const char* text : {"", "0", "0GB", "500", "-1GB", "GB", "1,5GB", "5 floppies", "50%", "1G1M"})
    EXPECT_THROW(ParseSize(text, "--max-db"), InputError) << text;
}

TEST(Settings, ListsAddUpAndOtherSettingsAreReplaced) {
  const Settings settings = Settings::Parse(
      "k", Overlay({{"allow", {"tf32"}}, {"python", {"a"}}}, {{"allow", {"split"}}, {"python", {"b"}}}));
  EXPECT_EQ(settings.allow, OutputAllowances(kTf32 | kSplit));
  EXPECT_EQ(settings.python, "b");
  EXPECT_EQ(Settings::Parse("k", Settings::ParseStored(settings.Stored())).allow, settings.allow);
}

TEST(Settings, ParamsKeepTheirTypes) {
  const Settings settings = Settings::Parse("k", {{"param", {"mode=4,0.5,True,None,fast"}}});
  EXPECT_EQ(settings.params.at("mode"), (std::vector<std::string>{"4", "0.5", "true", "null", "\"fast\""}));
  EXPECT_THROW(Settings::Parse("k", {{"param", {"mode"}}}), InputError);
}

TEST(ShellQuote, GivesAShellTheTextBack) {
  for (const std::string text : {"plain", "", "two words", "it's", "$(touch x) `y` \\ \" *", "a|b>c"}) {
    EXPECT_EQ(RunProgram({.arguments = {"sh", "-c", "printf %s " + ShellQuote(text)}}).output, text);
  }
}

}  // namespace
}  // namespace attnfuzz
