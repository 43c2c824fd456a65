#include "cases/layout/frame.h"

#include <gmock/gmock.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>

#include "cases/layout/forms.h"
#include "cases/recipe/case_text.h"
#include "cases/testing.h"
#include "cases/values/expand.h"

namespace attnfuzz {
namespace {

using testing::HasSubstr;

// A written frame, and a kernel's view of it by the rules of the C header alone.
class Stage {
 public:
  explicit Stage(const Case& c) : call_(Expand(c)), frame_(call_) {
    arena_ = mmap(nullptr, frame_.bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena_ == MAP_FAILED) throw std::bad_alloc();
    frame_.Write(static_cast<std::byte*>(arena_));
  }
  ~Stage() { munmap(arena_, frame_.bytes()); }

  const Attention& attention() const { return call_.attention; }
  const Tensor& operator[](std::string_view name) const { return frame_.Find(name)->tensor; }
  int64_t Index(std::string_view name, int64_t a, int64_t b = 0) const {
    return static_cast<int64_t>((*this)[name].Get(a, b));
  }

  std::byte* Query(const char* name, int64_t b, int64_t h, int64_t i, int64_t d) const {
    const Tensor& tensor = (*this)[name];
    return tensor.rank == 4 ? tensor.At(b, h, i, d) : tensor.At(Index("cu_seqlens_q", b) + i, h, d);
  }

  std::byte* Key(const std::string& name, int64_t b, int64_t h, int64_t j, int64_t d) const {
    if (call_.storage.form == Form::kPacked) return (*this)[name].At(Index("cu_seqlens_k", b) + j, h, d);
    if (frame_.Find("k_cache") == nullptr) return (*this)[name].At(b, h, j, d);
    const Tensor& cache = (*this)[name + "_cache"];
    if (call_.storage.form != Form::kPaged) return cache.At(b, h, j, d);
    return cache.At(Index("block_table", b, j / cache.shape[1]), j % cache.shape[1], h, d);
  }

  void Append() const {
    if (call_.storage.form != Form::kCache) return;
    const int64_t tokens = attention().q.shape[2];
    for (const Plane& plane : KeyPlanes(call_)) {
      const Tensor added = attention().k_scales ? LastTokens(attention(), plane.values, tokens) : (*this)[plane.name];
      for (int64_t b = 0; b < attention().batch(); ++b)
        Copy(added.Slice(0, b, 1),
             (*this)[plane.CacheName()].Slice(0, b, 1).Slice(2, Index("kv_lens", b) - tokens, tokens));
    }
  }

  // Writes b + h + i + d to the output, and b + 2h + i to the LSE.
  void Answer() const {
    const Attention& a = attention();
    const Tensor& lse = (*this)["lse"];
    for (const Output& output : kGradients)
      if (a.Has(output)) FillBits((*this)[output.name], std::array<uint16_t, 2>().data());
    for (int64_t b = 0; b < a.batch(); ++b) {
      for (int64_t h = 0; h < a.q_heads(); ++h) {
        for (int64_t i = 0; i < a.QLen(b); ++i) {
          for (int64_t d = 0; d < a.v_dim(); ++d)
            Store(a.dtype(), Query("out", b, h, i, d), static_cast<double>(b + h + i + d));
          Store(DType::kF32, lse.rank == 3 ? lse.At(b, h, i) : lse.At(h, Index("cu_seqlens_q", b) + i),
                static_cast<double>(b + 2 * h + i));
        }
      }
    }
  }

  Outputs Read() const { return frame_.Read(OutputSet().set()); }

  std::string Damage(bool declined = false) {
    const Outputs output = Read();
    return frame_.FindDamage(declined ? nullptr : &output).value_or(attnfuzz::Damage{"none"}).text;
  }

 private:
  Call call_;
  Frame frame_;
  void* arena_;
};

bool HasBitsOf(const std::byte* address, const Tensor& source, int64_t b, int64_t h, int64_t row, int64_t d) {
  return std::memcmp(address, source.At(b, h, row, d), SizeOf(source.dtype)) == 0;
}

void ExpectSequence(const Stage& stage, const Storage& storage, const Outputs& output, int64_t b, int64_t h) {
  const Attention& a = stage.attention();
  const int64_t freed = storage.freed_pages ? a.Reach(b).begin / storage.page_size * storage.page_size : 0;
  for (int64_t i = 0; i < a.QLen(b); ++i) {
    for (int64_t d = 0; d < a.head_dim(); ++d) ASSERT_TRUE(HasBitsOf(stage.Query("q", b, h, i, d), a.q, b, h, i, d));
    for (int64_t d = 0; d < a.v_dim(); ++d) ASSERT_EQ(output[kOut].Get(b, h, i, d), b + h + i + d);
    ASSERT_EQ(output[kLse].Get(b, h, i), b + 2 * h + i);
  }
  const Tensor k = Packed(a.k, a.k_scales), v = Packed(a.v, a.v_scales);
  for (int64_t j = freed; h < a.kv_heads() && j < a.KvLen(b); ++j) {
    for (int64_t d = 0; d < k.shape[3]; ++d) ASSERT_TRUE(HasBitsOf(stage.Key("k", b, h, j, d), k, b, h, j, d));
    for (int64_t d = 0; d < v.shape[3]; ++d) ASSERT_TRUE(HasBitsOf(stage.Key("v", b, h, j, d), v, b, h, j, d));
  }
}

void ExpectCleanCall(const Case& c) {
  SCOPED_TRACE(CaseLine(c));
  Stage stage(c);
  if (c.storage.invalid != Invalid::kNone) {
    ASSERT_EQ(stage.Damage(true), "none");
    return;
  }
  stage.Append();
  stage.Answer();
  const Outputs output = stage.Read();
  for (int64_t n = 0; n < c.batch * c.q_heads; ++n)
    ExpectSequence(stage, c.storage, output, n / c.q_heads, n % c.q_heads);
  for (const auto& [name, source] : {std::pair{"mask", stage.attention().mask}, {"blocks", stage.attention().blocks}}) {
    if (!source || stage[name].Count() == 0) continue;
    Tensor given = stage[name];
    given.shape = source.shape;
    ASSERT_EQ(HashElements(given), HashElements(source));
  }
  for (int64_t b = 0; c.backward && c.q_heads * c.VDim() > 0 && b < c.batch; ++b) {
    for (int64_t i = 0; i < (IsPacked(c.storage.form) ? c.QLen(b) : c.q_len); ++i) {
      ASSERT_EQ(Load(c.dtype, stage.Query("dout", b, c.q_heads - 1, i, c.VDim() - 1)),
                i < c.QLen(b) ? stage.attention().dout.Get(b, c.q_heads - 1, i, c.VDim() - 1) : 0);
    }
  }
  ASSERT_EQ(stage.Damage(), "none");
}

TEST(Frame, HoldsTheCallInEveryFormAndPlacement) {
  Random random(5);
  for (int n = 0; n < 1500 && !HasFailure(); ++n) ExpectCleanCall(DrawCase(random));
}

TEST(Frame, HoldsTheCallInFarMemory) {
  Random random(6);
  for (int n = 0; n < 60 && !HasFailure(); ++n) {
    Case c = DrawCase(random);
    Storage& storage = c.storage;
    random.OneOf({&storage.q, &storage.k, &storage.v, &storage.out, &storage.mask})->strides =
        random.OneOf({Strides::kFar, Strides::kFarther});
    storage.page_order = PageOrder::kFar;
    Normalize(c);
    ExpectCleanCall(c);
  }
  const Stage stage(ParseCase(R"({"batch":3,"kv_len":2,"k_strides":"far"})"));
  EXPECT_GE(2 * stage["k"].strides[0], int64_t{1} << 31);
}

TEST(Frame, FillsWhatTheKernelMustIgnore) {
  EXPECT_EQ(Stage(ParseCase(R"({"form":"decode","kv_len":2,"capacity":3})"))["v_cache"].Get(0, 0, 2), 1000);
  EXPECT_TRUE(std::isnan(Stage(ParseCase(R"({"form":"cache","kv_len":2,"fill":"nan"})"))["k_cache"].Get(0, 0, 1)));
  EXPECT_TRUE(std::isnan(Stage(ParseCase(R"({"form":"padded","kv_lens":[2,1],"fill":"nan"})"))["k"].Get(1, 0, 1)));
}

TEST(Frame, NamesEachKindOfDamage) {
  const struct {
    const char *fields, *tensor;
    int64_t element;
    const char* message;
  } rows[] = {
      {R"("form":"dense")", "k", 9, "k[0,0,2,1] was changed"},
      {R"("layout":"BSHD")", "q", 4, "q[0,1,0,0] was changed"},
      {R"("form":"dense")", "out", -1, "memory before out was changed"},
      {R"("form":"dense")", "out", 16, "memory after out was changed"},
      {R"("form":"packed")", "lse", 4, "memory after lse was changed"},
      {R"("out_strides":"padded_odd")", "out", 4, "memory between the rows of out was changed"},
      {R"("form":"paged")", "block_table", 0, "block_table[0,0] was changed"},
      {R"("form":"cache","capacity":6)", "v_cache", 20, "v_cache[0,0,5,0] is wrong after the append"},
      {R"("mask":"additive")", "mask", 1, "mask[0,0,0,1] was changed"},
  };
  const std::string sizes = R"({"q_heads":2,"q_len":2,"kv_len":5,"head_dim":4,)";
  for (const auto& row : rows) {
    Stage stage(ParseCase(sizes + row.fields + "}"));
    stage.Append();
    stage.Answer();
    stage[row.tensor].data[row.element * 4] ^= std::byte{1};
    EXPECT_EQ(stage.Damage(), row.message);
  }

  const Case cache = ParseCase(sizes + R"("form":"cache"})");
  Stage forgetful(cache), idle(cache), partial(cache), declining(cache);
  forgetful.Answer();
  EXPECT_EQ(forgetful.Damage(), "k_cache[0,0,3,0] is wrong after the append");
  idle.Append();
  EXPECT_EQ(idle.Damage(), "out[0,0,0,0] was left unwritten");
  partial.Append();
  Copy(TensorOf(DType::kF32, partial["out"].Shape()), partial["out"]);
  EXPECT_THAT(partial.Damage(), HasSubstr("lse[0,0,0] was left unwritten"));
  EXPECT_EQ(declining.Damage(true), "none");
}

}  // namespace
}  // namespace attnfuzz
