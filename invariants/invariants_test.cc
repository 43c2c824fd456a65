#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "cases/layout/frame.h"
#include "cases/recipe/case_text.h"
#include "cases/testing.h"
#include "cases/values/expand.h"
#include "invariants/difference.h"
#include "invariants/invariant.h"
#include "oracles/oracle.h"

namespace attnfuzz {
namespace {

using testing::ElementsAre;

std::vector<Relative> RelativesOf(InvariantId id, const Case& c, const std::string& domain = "") {
  return kInvariants[id].relatives({c, Expand(c), Domain::Parse(domain)});
}

std::vector<std::string> Texts(InvariantId id, const std::string& line, const std::string& domain = "") {
  std::vector<std::string> texts;
  for (const Relative& relative : RelativesOf(id, ParseCase(line), domain)) texts.push_back(relative.text);
  return texts;
}

// The exact answer in one row of an output.
std::vector<double> AnswerOf(const Attention& a, const Expected& expected, const Output& output, const OutputRow& row) {
  std::vector<double> answer;
  const Tensor& gradient = expected.gradients[output.id].exact;
  for (int64_t d = 0; IsGradient(output.id) && d < a.Width(output); ++d)
    answer.push_back(output.id == kDsinks ? gradient.Get(row.head) : gradient.Get(row.batch, row.head, row.token, d));
  if (IsGradient(output.id)) return answer;
  const auto found = std::ranges::find_if(expected.rows, [&](const ExpectedRow& other) {
    return other.batch == row.batch && other.head == row.head && other.query == row.token;
  });
  const size_t index = found - expected.rows.begin();
  return {expected[output.id].Exact(index), expected[output.id].Exact(index + 1)};
}

std::vector<std::string> LayoutOf(const Call& call) {
  std::vector<std::string> layout;
  for (const Frame frame(call); const Slot& slot : frame.slots())
    layout.push_back(slot.name + slot.tensor.ShapeText() + testing::PrintToString(slot.tensor.strides));
  return layout;
}

TEST(Relatives, HaveTheSameAnswerInTheRowsThatTheyShareAndAreAsTheirCasesSay) {
  Random random(1);
  std::map<std::pair<InvariantId, OutputId>, int> rows;
  for (int n = 0; n < 500; ++n) {
    Case c = DrawCase(random);
    c.storage.invalid = Invalid::kNone;
    c.nan_q = NanQuery::kNone;
    c.score_gain = c.value_gain = c.dout_gain = 0;
    if (n % 2 == 0) c.kv_dtype = Encoded::kNo;
    if (n % 4 == 0) c.options.causal = Causal::kBottomRight;
    Normalize(c);
    SCOPED_TRACE(CaseLine(c));
    const Attention a = Expand(c).attention;
    const Expected own = Expect(a, {});
    for (const Invariant& invariant : kInvariants) {
      for (const Relative& relative : RelativesOf(invariant.id, c)) {
        ASSERT_EQ(LayoutOf(relative.call), LayoutOf(Expand(relative.c))) << relative.text;
        const Expected other = Expect(relative.call.attention, {});
        for (const Output& output : kOutputs) {
          ForEachSharedRow(relative, output, [&](const OutputRow& ours, const OutputRow& theirs) {
            const std::vector<double> x = AnswerOf(a, own, output, ours);
            const std::vector<double> y = AnswerOf(relative.call.attention, other, output, theirs);
            for (size_t d = 0; d < x.size(); ++d) {
              if (std::isfinite(x[d])) ASSERT_NEAR(x[d], y[d], 1e-7 * (1 + std::fabs(x[d]))) << relative.text;
            }
            ++rows[{invariant.id, output.id}];
          });
        }
      }
    }
  }
  for (const Invariant& invariant : kInvariants) {
    for (const OutputId output : {kOut, kLse, kDq}) EXPECT_GT((rows[{invariant.id, output}]), 20) << invariant.name;
    EXPECT_EQ((rows[{invariant.id, kDk}]) > 0, invariant.id != kChunks) << invariant.name;
  }
}

TEST(Relatives, OfABatchAreItsLastAndShortestSequencesAndOneByTheSeed) {
  EXPECT_THAT(
      Texts(kBatch, R"({"form":"packed","batch":6,"q_lens":[4,4,1,0,4,4],"kv_lens":[9,2,9,9,9,9],"seed":4})"),
      ElementsAre("with sequence 1 alone", "with sequence 2 alone", "with sequence 4 alone", "with sequence 5 alone"));
  EXPECT_THAT(Texts(kBatch, R"({"batch":2})", "batch>=2"), ElementsAre());
  EXPECT_THAT(Texts(kBatch, R"({"batch":2,"kv_len":2,"v_strides":"far"})"), ElementsAre());
}

TEST(Relatives, OfChunksAreThoseThatTheKernelCanBeGiven) {
  const std::string square = R"({"q_len":8,"kv_len":8,"causal":"top_left"})";
  EXPECT_THAT(Texts(kChunks, square), ElementsAre("with queries 0 to 3 as a chunk", "with queries 4 to 6 as a chunk",
                                                  "with query 7 as a step of its own"));
  EXPECT_THAT(Texts(kChunks, square, "causal=none,top_left mask=none"),
              ElementsAre("with queries 0 to 3 as a chunk", "with query 7 as a step of its own"));
  EXPECT_THAT(Texts(kChunks, R"({"q_len":8,"kv_len":8})"), ElementsAre());
}

TEST(Relatives, OfAPlacementHaveThePlainestThatTheKernelTakes) {
  const std::string paged = R"({"form":"paged","kv_len":9,"page_size":512,"page_order":"shuffled","q_offset":3})";
  EXPECT_THAT(Texts(kPlacement, paged), ElementsAre("with page_order=in_order page_size=16 q_offset=0"));
  EXPECT_THAT(Texts(kPlacement, paged, "page_size%256=0 q_offset=3"),
              ElementsAre("with page_order=in_order page_size=256"));
  EXPECT_THAT(Texts(kPlacement, R"({"layout":"BSHD"})", "layout=BSHD"), ElementsAre());
}

TEST(Relatives, OfHiddenKeysChangeOnlyThoseAndTheUnusedSlots) {
  const Case c = ParseCase(R"({"q_len":3,"kv_len":3,"causal":"top_left"})");
  const std::vector<double> k = Elements(Expand(c).attention.k);
  EXPECT_THAT(Elements(RelativesOf(kHiddenKeys, c).at(0).call.attention.k),
              ElementsAre(k[0], k[1], RoundTo(DType::kF32, -3 * k[2])));
  EXPECT_EQ(RelativesOf(kHiddenKeys, ParseCase(R"({"form":"decode","capacity":4})")).at(0).call.storage.fill,
            Fill::kZero);
  EXPECT_THAT(Texts(kHiddenKeys, R"({"kv_len":4,"mask":"additive","mask_pattern":"hide_last","mask_hidden":"-1e4"})"),
              ElementsAre());
}

TEST(Difference, CountsNeitherTheSignOfZeroNorNanNorARowThatIsLeftOpen) {
  const Case c = ParseCase(R"({"dtype":"f16","q_len":2,"head_dim":3,"causal":"bottom_right"})");  // Row 0 sees no key.
  const Relative again = RelativesOf(kRepeat, c).at(0);
  const auto text = [&](const std::vector<double>& out, const std::vector<double>& lse, bool any_if_empty) {
    const Outputs own = {
        {TensorOf(DType::kF16, {1, 1, 2, 3}, {0, 0, 0, 0, kNan, 1}), TensorOf(DType::kF32, {1, 1, 2}, {0, 1})}};
    const Outputs other = {{TensorOf(DType::kF16, {1, 1, 2, 3}, out), TensorOf(DType::kF32, {1, 1, 2}, lse)}};
    return FindDifference(own, again, other, any_if_empty).value_or(Difference{}).text;
  };
  EXPECT_EQ(text({0, 0, 0, -0.0, -kNan, 1}, {-kInfinity, 1}, false), "");
  EXPECT_EQ(text({5, 0, 0, 0, kNan, 1}, {0, 1}, true), "");
  EXPECT_EQ(text({0x1p-24, 0, 0, 0, kNan, 1 + 0x1p-9}, {0, 1}, false),
            "out[0,0,1,2] = 1, but 1.0019531 in the next call: 0.002 apart (2 ulp); 2 of 6 elements differ");
  EXPECT_EQ(text({0, 0, 0, 0, kNan, 1}, {0, kNan}, false),
            "lse[0,0,1] = 1, but nan in the next call: not both finite; 1 of 2 elements differ");
}

TEST(Invariants, AreReadAsPeopleTypeThem) {
  EXPECT_EQ(ParseInvariants(" Batch, hidden "), Only(kBatch) | Only(kHiddenKeys));
  EXPECT_TRUE(ParseInvariants("all").all());
  EXPECT_THAT(ErrorOf([] { ParseInvariants("chunk"); }), testing::EndsWith("did you mean 'chunks'?"));
}

}  // namespace
}  // namespace attnfuzz
