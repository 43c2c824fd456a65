#include "db/schema.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/paths.h"

namespace attnfuzz {
namespace {

class Schema : public testing::Test {
 protected:
  ~Schema() override { fs::remove(database.path()); }

  const Connection database{fmt::format("{}schema-{}.db", testing::TempDir(), getpid()), Connection::Access::kCreate};
};

TEST_F(Schema, KeepsEachFigureUnderItsOwnName) {
  UpgradeSchema(database);
  Outcome outcome{.verdict = Verdict::kOverBudget, .output_hash = ~uint64_t{0}, .sampled = true};
  outcome.figures[kOut] = {1, 2, 3, 4};
  outcome.figures[kLse] = {5, 6, 7, 8};
  for (const Output& output : kGradients) {
    const double first = 4 * int{output.id} + 4;
    outcome.figures[output.id] = {first, first + 1, first + 2, first + 3};
  }
  outcome.figures.ratio = 9;
  outcome.figures.row_ratio = 10;
  outcome.figures.quantization_error = 11;
  Statement insert = database.Insert("_pinned", kPinnedColumns + OutcomeColumns());
  BindOutcome(insert.With(1, 0, 1, nullptr), outcome).Run();

  Statement named = database.Query(
      "SELECT out_ratio, rms, bias, max_error, lse_ratio, lse_rms, lse_bias, lse_error, ratio, row_ratio, "
      "quantization_error, dq_ratio, dq_rms, dq_bias, dq_error, dk_ratio, dk_rms, dk_bias, dk_error, dv_ratio, dv_rms, "
      "dv_bias, dv_error, dsinks_ratio, dsinks_rms, dsinks_bias, dsinks_error, ns FROM _pinned");
  ASSERT_TRUE(named.Next());
  for (int column = 0; column < 27; ++column) EXPECT_EQ(named.Real(column), column + 1) << named.ColumnName(column);
  EXPECT_TRUE(named.IsNull(27));

  Statement row = database.Query("SELECT " + OutcomeColumns() + " FROM _pinned");
  ASSERT_TRUE(row.Next());
  const Outcome read = ReadOutcome(row, 0);
  EXPECT_EQ(std::bit_cast<FigureList>(read.figures), std::bit_cast<FigureList>(outcome.figures));
  EXPECT_EQ(std::tie(read.verdict, read.output_hash, read.ns, read.sampled),
            std::tie(outcome.verdict, outcome.output_hash, outcome.ns, outcome.sampled));
}

TEST_F(Schema, LeavesThePresentOneAlone) {
  UpgradeSchema(database);
  const std::optional<int64_t> changes = database.QueryInt("PRAGMA schema_version");
  UpgradeSchema(database);
  ShowAsPresentSchema(database);
  EXPECT_EQ(database.QueryInt("PRAGMA schema_version"), changes);
  EXPECT_EQ(database.QueryInt("SELECT count(*) FROM sqlite_temp_master"), 0);
}

}  // namespace
}  // namespace attnfuzz
