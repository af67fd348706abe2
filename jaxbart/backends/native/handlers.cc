// The kernels' entry points for jax.ffi. cpu.py has checked shapes and types, and kernels.py gives
// the arguments in order, with an empty array for one that is absent.
#include "attention.h"
#include "linear.h"
#include "rows.h"
#include "xla/ffi/api/ffi.h"

namespace jaxbart {

namespace ffi = xla::ffi;

// An array from XLA. It converts to a pointer to its elements, which is null if there are none.
struct Array {
  ffi::AnyBuffer buffer;

  int64_t size() const { return buffer.element_count(); }
  int64_t shape(int axis) const { return buffer.dimensions()[axis]; }
  int64_t width() const { return buffer.dimensions().back(); }
  ffi::DataType type() const { return buffer.element_type(); }

  template <typename Element>
  operator Element*() const {
    return size() ? static_cast<Element*>(buffer.untyped_data()) : nullptr;
  }
};

// All kernels share one signature, since each of XLA's bindings takes a second to compile.
struct Call {
  ThreadPool pool;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  ffi::Dictionary settings;

  Array Argument(int index) const { return {*arguments.get<ffi::AnyBuffer>(index)}; }
  Array Result(int index) const { return {**results.get<ffi::AnyBuffer>(index)}; }
};

void RunLinear(const Call& call) {
  const Array weight = call.Argument(1), live = call.Argument(4);
  const Product product{
      .x = call.Argument(0),
      .weight = weight,
      .scale = call.Argument(2),
      .bias = call.Argument(3),
      .y = call.Result(0),
      .ins = weight.shape(1),
      .outs = weight.shape(0),
      .activation = Activation(*call.settings.get<int32_t>("activation")),
  };
  const auto multiply = call.Argument(0).type() == ffi::BF16 ? MultiplyInBfloat16
                        : weight.type() == ffi::S8           ? MultiplyInInt8
                        : weight.type() == ffi::BF16         ? MultiplyInFloat32<Bfloat16>
                        : weight.type() == ffi::F16          ? MultiplyInFloat32<Float16>
                                                             : MultiplyInFloat32<float>;
  Linear(call.pool, multiply, product, live, live.size());
}

void RunTranspose(const Call& call) {
  const Array x = call.Argument(0);
  TransposeBfloat16(call.pool, x, x.shape(0), x.shape(1), call.Result(0));
}

void RunAttention(const Call& call) {
  const Array query = call.Argument(0), key = call.Argument(1);
  const Array mask = call.Argument(5), bias = call.Argument(6), table = call.Argument(7);
  const AttentionArguments arguments{
      .query = query,
      .key = {.rows = key, .scales = call.Argument(2)},
      .value = {.rows = call.Argument(3), .scales = call.Argument(4)},
      .mask = mask,
      .bias = bias,
      .output = call.Result(0),
      .batch = query.shape(0),
      .heads = query.shape(2),
      .queries = query.shape(1),
      .keys = key.shape(2),
      .width = query.width(),
      .groups = mask.shape(1),
      .group_size = mask.width(),
      .bias_batch = std::max<int64_t>(bias.shape(0), 1),
      .scale = *call.settings.get<float>("scale"),
      .soft_cap = *call.settings.get<float>("soft_cap"),
      .relative = {table, call.Argument(8), call.Argument(9), int32_t(table.width() / 2)},
      .key_segments = call.Argument(10),
  };
  if constexpr (kWeightFlip != 0) {  // Attention's weights are unsigned bytes, which only x86 takes.
    if (*call.settings.get<bool>("in_bytes")) return AttentionInBytes(call.pool, arguments);
  }
  const auto attention = key.type() == ffi::S8     ? Attention<int8_t>
                         : key.type() == ffi::BF16 ? Attention<Bfloat16>
                                                   : Attention<float>;
  attention(call.pool, arguments);
}

// Calls body(row's number, its elements, their count) for each row of the first argument.
void ForEachRow(const Call& call, auto body) {
  const float* x = call.Argument(0);
  const int64_t width = call.Argument(0).width(), rows = call.Argument(0).size() / width;
  ParallelForRows(call.pool, rows, width, [&](int64_t row) { body(row, x + row * width, width); });
}

void RunNormalize(const Call& call) {
  const float *scale = call.Argument(1), *bias = call.Argument(2);
  const bool centre = *call.settings.get<bool>("centre");
  const float epsilon = *call.settings.get<float>("epsilon");
  float* y = call.Result(0);
  ForEachRow(call, [&](int64_t row, const float* x, int64_t width) {
    NormalizeRow(x, scale, bias, width, centre, epsilon, y + row * width);
  });
}

void RunQuantize(const Call& call) {
  int8_t* bytes = call.Result(0);
  float* scales = call.Result(1);
  ForEachRow(call, [&](int64_t row, const float* x, int64_t width) {
    scales[row] = Quantize(x, width, bytes + row * width);
  });
}

void RunLogSumExp(const Call& call) {
  float* y = call.Result(0);
  ForEachRow(call, [&](int64_t row, const float* x, int64_t size) { y[row] = LogSumExp(x, size); });
}

void RunTopK(const Call& call) {
  float* best = call.Result(0);
  int32_t* places = call.Result(1);
  const int64_t k = call.Result(0).width();
  ForEachRow(call, [&](int64_t row, const float* x, int64_t size) {
    TopK(x, size, k, best + row * k, places + row * k);
  });
}

// XLA's pool knows nothing of a container's quota, nor of programs that run side by side.
std::atomic<int64_t> most_threads{INT64_MAX};

template <void (*kKernel)(const Call&)>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary settings) {
  auto schedule = [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); };
  const int64_t threads = std::min<int64_t>(pool.num_threads(), most_threads);
  kKernel({{threads, schedule}, arguments, results, settings});
  return ffi::Error::Success();
}

auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

// All else is hidden, so that builds for two instruction sets can share a process.
#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_linear, Handle<RunLinear>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_transpose, Handle<RunTranspose>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_attention, Handle<RunAttention>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_normalize, Handle<RunNormalize>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_quantize, Handle<RunQuantize>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_log_sum_exp, Handle<RunLogSumExp>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_top_k, Handle<RunTopK>, Binding());

extern "C" void jaxbart_limit_threads(int most) { most_threads = most; }

#ifdef JAXBART_HAS_TILES
extern "C" int jaxbart_tiles_agree() { return TilesAgreeWithVectors(); }
#endif

// narrowing.py calls these two through ctypes.
extern "C" int jaxbart_to_float16(int64_t rows, int64_t width, const float* x, Float16* narrow) {
  return NarrowToFloat16(x, rows * width, narrow);
}

extern "C" void jaxbart_to_rotated_int8(int64_t rows, int64_t width, const float* x, int8_t* bytes,
                                        float* scales) {
  for (int64_t row = 0; row < rows; ++row) {
    scales[row] = QuantizeRotated(x + row * width, width, bytes + row * width);
  }
}
#pragma GCC visibility pop

}  // namespace jaxbart
