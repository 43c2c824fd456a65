#include "recordings/recording.h"

#include <gmock/gmock.h>

#include <cstdlib>

#include "base/limits.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/footprint.h"
#include "cases/testing.h"
#include "cases/values/expand.h"
#include "recordings/cann.h"
#include "recordings/disk.h"
#include "recordings/numpy.h"
#include "recordings/reader.h"
#include "recordings/safetensors.h"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class Files : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "attnfuzz-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root_ = pattern;
  }
  void TearDown() override { fs::remove_all(root_); }

  fs::path NewFolder() {
    const fs::path folder = root_ / std::to_string(folders_++);
    fs::create_directory(folder);
    return folder;
  }

 private:
  fs::path root_;
  int folders_ = 0;
};

// No two elements are alike, so any mix-up of axes shows.
Outputs Counting(const Case& c) {
  return {{TensorOf(DType::kF64, {c.batch, c.q_heads, c.q_len, c.VDim()}),
           TensorOf(DType::kF32, {c.batch, c.q_heads, c.q_len})}};
}

Arrays Answered(const Case& c) {
  const Call call = Expand(c);
  Arrays arrays = ToArrays(c, call);
  arrays.tensors["out"] = AsRecorded(call, kOutputs[kOut], Counting(c)[kOut]);
  arrays.tensors["lse"] = AsRecorded(call, kOutputs[kLse], Counting(c)[kLse]);
  for (const Output& output : kGradients) {
    if (!call.attention.Has(output)) continue;
    arrays.tensors[output.name] = AsRecorded(call, output, TensorOf(DType::kF64, call.attention.Shape(output)));
  }
  if (c.storage.form != Form::kCache || !c.IsQuantized()) return arrays;
  Call appended = call;
  appended.storage.form = Form::kDecode;
  for (const auto& [name, tensor] : ToArrays(c, appended).tensors)
    if (name[0] != 'q' && tensor.rank > 2 && (name.ends_with("_cache") || name.ends_with("_descale")))
      arrays.tensors[name + "_after"] = tensor;
  return arrays;
}

void ExpectRecordingOf(const Case& c, const Recording& recording) {
  const Attention a = Expand(c).attention;
  ASSERT_EQ(HashInputs(recording.call.attention, c.storage.freed_pages), HashInputs(a, c.storage.freed_pages));
  for (int64_t b = 0; b < c.batch; ++b) {
    const auto rows = [&](const Tensor& tensor) { return Elements(tensor.Slice(0, b, 1).Slice(2, 0, a.QLen(b))); };
    ASSERT_EQ(rows(recording.outputs[kOut]), rows(Counting(c)[kOut]));
    ASSERT_EQ(rows(recording.outputs[kLse]), rows(Counting(c)[kLse]));
  }
}

TEST_F(Files, EveryFormSurvivesEachFormat) {
  Random random(7);
  for (int n = 0; n < 600 && !HasFailure(); ++n) {
    const Case c = DrawCase(random);
    if (c.storage.invalid != Invalid::kNone || c.batch == 0) continue;
    SCOPED_TRACE(CaseLine(c));
    Arrays arrays = Answered(c);
    if (n % 3 == 0) arrays.metadata.erase("form");  // The names of the tensors tell it.
    const fs::path path = n % 2 == 0 ? NewFolder() : NewFolder() / "r.safetensors";
    (n % 2 == 0 ? WriteNpyFolder : WriteSafetensors)(path, arrays);
    const Recording recording = ReadRecording(path);
    ExpectRecordingOf(c, recording);
    EXPECT_EQ(recording.call.storage.form, c.storage.form);
    EXPECT_EQ(CaseLine(CaseOf(recording)), CaseLine(c));
  }
}

TEST_F(Files, CannFoldersHoldWhatTheyAdmit) {
  for (const char* fields :
       {R"("form":"packed","q_lens":[3,1],"kv_lens":[7,200],"causal":"top_left")", R"("q_len":2,"kv_len":5)",
        R"("form":"paged","page_order":"shuffled","q_lens":[3,1],"kv_lens":[7,300],"causal":"bottom_right")"}) {
    const Case c = ParseCase(std::string(R"({"dtype":"bf16","q_heads":4,"kv_heads":2,"head_dim":8,)") + fields + "}");
    ASSERT_EQ(CannObstacle(c), std::nullopt);
    const fs::path folder = NewFolder();
    WriteCannFolder(folder, c, Expand(c).attention, Counting(c));
    for (const char* lse : {"golden_lse.bin", "golden_gpu_lse.bin"})
      ExpectRecordingOf(c, ReadRecording(folder, {.output = "golden_gpu.bin", .lse = lse}));
    fs::resize_file(folder / "q.bin", 10);
    EXPECT_THAT(ErrorOf([&] { ReadRecording(folder); }), HasSubstr("q.bin has 10 bytes, but bf16 ["));
  }
  EXPECT_EQ(CannArgs::Parse("3 24 300\t4 2 32 True 1 FP16 1\r\n").Text(), "3 24 300 4 2 32 1 1 half 1");
  EXPECT_THAT(ErrorOf([] { CannArgs::Parse("1 2 3"); }), HasSubstr("found 3 arguments, but expected 10"));
  EXPECT_THAT(ErrorOf([] { CannArgs::Parse("1 1 1 1 1 8 0 3 half 0"); }), HasSubstr("mask_type is 3"));
}

TEST_F(Files, NeverOverwrites) {
  const fs::path file = NewFolder() / "a";
  WriteNewFile(file, "first");
  EXPECT_THAT(ErrorOf([&] { WriteNewFile(file, "second"); }), HasSubstr("cannot write"));
  EXPECT_EQ(MappedFile(file).bytes(), "first");
}

Arrays Small(const std::string& fields) {
  return Answered(ParseCase(R"({"batch":2,"q_heads":2,"q_len":3,"kv_len":5,"head_dim":4)" +
                            (fields.empty() ? "" : "," + fields) + "}"));
}

TEST(Recording, NamesATensorThatDoesNotFit) {
  using enum DType;
  const char *packed = R"("form":"packed")", *paged = R"("form":"paged","page_size":4)", *cache = R"("form":"cache")";
  const char* sparse = R"("form":"sparse","block_q":4,"block_k":4)";
  const struct {
    const char *fields, *name;
    Tensor tensor;
    const char* message;
  } rows[] = {
      {"", "v", TensorOf(kF32, {2, 2, 6, 4}),
       "v has shape [2, 2, 6, 4], but [B, H, S, D] in layout BHSD should be [2, 2, 5, any]"},
      {"", "out", TensorOf(kF16, {2, 2, 3, 4}), "out is f16, but should be f32 like q, or wider"},
      {"", "lse", TensorOf(kF32, {2, 3}), "should be [2, 2, 3]"},
      {"", "mask", TensorOf(kBool, {2, 5}), "does not broadcast to [B, H, Sq, Sk] = [2, 2, 3, 5]"},
      {"", "mask", TensorOf(kI64, {3, 5}), "either polarity"},
      {"", "maks", TensorOf(kBool, {3, 5}), "unknown tensor 'maks'; did you mean 'mask'?"},
      {"", "attn_mask", TensorOf(kBool, {3, 5}), "did you mean 'mask'?"},
      {"", "blocks", TensorOf(kU16, {1}), "form dense takes no tensor 'blocks'"},
      {R"("dtype":"bf16")", "k", TensorOf(kF32, {1}, {0.1}), "which is no bf16"},
      {R"("form":"padded")", "kv_lens", TensorOf(kI64, {2}, {5, 6}), "kv_lens[1] is 6, but should be from 0 to 5"},
      {R"("form":"padded")", "q_lens", TensorOf(kF32, {2}), "must hold integers"},
      {packed, "cu_seqlens_q", TensorOf(kI32, {3}, {0, 4, 3}), "never fall"},
      {packed, "cu_seqlens_k", TensorOf(kI32, {3}, {0, 5, 9}), "kv_lens[1] is 5, but cu_seqlens_k leaves it 4 tokens"},
      {packed, "kv_lens", TensorOf(kI32, {2}, {6, 4}), "cu_seqlens_k leaves it 5 tokens"},
      {paged, "block_table", TensorOf(kI32, {2, 2}, {0, 1, 2, 5}), "block_table[1,1] is 5, but the cache has 5 pages"},
      {paged, "block_table", TensorOf(kI32, {2, 2}, {-1, 1, 2, 3}), "block_table[0,0] is -1"},
      {paged, "block_table", TensorOf(kI32, {2, 1}), "kv_lens[0] is 5, but should be from 0 to 4"},
      {cache, "kv_lens", TensorOf(kI32, {2}, {2, 5}), "counts the 3 appended tokens"},
      {sparse, "blocks", TensorOf(kI32, {2, 2, 1, 2}), "blocks[0,1,0,0] is 2"},
      {sparse, "blocks", TensorOf(kI32, {2, 2, 1, 2}, {-1, 0, 0, 1, 0, 1, 0, 1}), "blocks[0,0,0,1] is 0"},
  };
  for (const auto& row : rows) {
    Arrays arrays = Small(row.fields);
    arrays.tensors[row.name] = row.tensor;
    EXPECT_THAT(ErrorOf([&] { ToRecording(arrays); }), HasSubstr(row.message));
  }
}

TEST(Recording, TellsASlipFromOtherMetadata) {
  const auto error = [](const char* name, const char* text) {
    Arrays arrays = Small("");
    arrays.metadata = {{name, text}};
    return ErrorOf([&] { ToRecording(arrays); });
  };
  EXPECT_THAT(error("casual", "top_left"), HasSubstr("did you mean 'causal'?"));
  EXPECT_THAT(error("sm_scale", "2"), HasSubstr("did you mean 'scale'?"));
  EXPECT_THAT(error("causal", "True"), HasSubstr("ambiguous with 3 queries and 5 keys"));
  EXPECT_THAT(error("mask", "causal"), HasSubstr("must be a tensor"));
  for (const char* name : {"format", "date", "task", "seed", "model", "q_len", "kv_heads"})
    EXPECT_EQ(error(name, "1"), "no error");
}

TEST(Recording, BroadcastsAMaskFromItsLastAxis) {
  Arrays arrays = Small("");
  arrays.tensors["mask"] = TensorOf(DType::kF64, {2, 1, 5});
  const Recording recording = ToRecording(arrays);
  EXPECT_THAT(BiasRow(recording.call.attention, 0, 1, 2), testing::ElementsAre(5, 6, 7, 8, 9));
  EXPECT_FALSE(recording.exported_from);
  EXPECT_NE(HashInputs(recording.call.attention), HashInputs(ToRecording(arrays, {{"scale", "2"}}).call.attention));
}

TEST(Recording, ChecksTheCacheAfterTheCall) {
  Arrays arrays = Small(R"("form":"cache","capacity":7,"fill":"nan")");
  const Tensor after = arrays.tensors["v_cache_after"] = arrays.tensors["v_cache"].As(DType::kF32);
  EXPECT_THAT(ToRecording(arrays).damage.value_or(""), HasSubstr("v_cache[0,0,2,0] is wrong after the append"));
  Copy(arrays.tensors["v"], after.Slice(2, 2, 3));
  EXPECT_EQ(ToRecording(arrays).damage, std::nullopt);
  Store(after.dtype, after.At(1, 0, 6, 3), 0);
  EXPECT_THAT(ToRecording(arrays).damage.value_or(""), HasSubstr("v_cache[1,0,6,3] was changed"));
}

std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

TEST(Safetensors, RefusesBeforeItAllocates) {
  const auto tensor = [](const std::string& name, const std::string& shape, const std::string& offsets) {
    return '"' + name + R"(":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
  };
  const std::pair<std::string, const char*> rows[] = {
      {tensor("q", "[2]", "[0,4]"), "tensor 'q': it has 4 bytes of data, but the shape [2] of 4-byte elements needs 8"},
      {tensor("q", "[2]", "[0,8]"), "ends at byte 8 of the data, but there are only 4"},
      {tensor("q", "[4294967296,4294967296]", "[0,0]"), "past the limit of 8 GiB"},
      {tensor("q", "[0,4294967296]", "[0,0]"), "empty array"},
      {tensor("q", "[-1]", "[0,4]"), "must be a list of sizes"},
      {tensor("q", "[1]", "[0,4]") + "," + tensor("k", "[1]", "[0,4]"), "overlaps"},
      {R"("q":)" + std::string(50, '['), "nested past the limit"},
      {std::string(limits::kHeaderBytes, ' '), "past the limit of 1 MiB"},
  };
  for (const auto& row : rows)
    EXPECT_THAT(ErrorOf([&] { ParseSafetensors(Safetensors("{" + row.first + "}", "abcd")); }), HasSubstr(row.second));
}

}  // namespace
}  // namespace attnfuzz
