// For most ops Paddle falls back to the CPU's kernel, on copies. The few below are registered for
// the device itself: each runs the CPU's kernel on the device's own memory and generator.
#pragma once

#include <xmmintrin.h>

#include <list>

#include "memory.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/kernel_registry.h"

namespace mock {

using Tensor = phi::DenseTensor;
using Optional = paddle::optional<Tensor>;
using Type = phi::DataType;

phi::KernelKey key(phi::Backend backend, Type type) {
  return {backend, phi::DataLayout::ALL_LAYOUT, type};
}

// Turns the arguments of one call into those of the CPU's kernel, and takes its results back.
class Arguments {
 public:
  // `widened` is a half-precision dtype for which the CPU lacks the kernel, and runs float32's.
  Arguments(phi::DeviceContext& cpu, Type widened) : cpu_(cpu), widened_(widened) {}

  template <class Attribute>
  const Attribute& on_cpu(const Attribute& attribute) { return attribute; }

  const Tensor& on_cpu(const Tensor& input) {
    if (input.dtype() != widened_) return view(input);
    if (input.Holder() && input.Holder()->ptr()) return held_.emplace_back(cast(view(input), Type::FLOAT32));
    Tensor& shape = empty(Type::FLOAT32, input.dims());  // it has no entries, or they are not needed
    if (!shape.numel()) cpu_.Alloc(&shape, Type::FLOAT32);
    return shape;
  }

  Optional on_cpu(const Optional& input) {
    if (!input) return {};
    if (!weight_) weight_ = &*input;
    return on_cpu(*input);
  }

  Tensor* on_cpu(Tensor* output) {
    if (!output) {
      // The CPU's layer_norm_grad leaves the weight out of dX unless it is also asked for its
      // second output, the weight's gradient. A GPU's does not.
      return weight_ && outputs_.size() == 1 ? &empty(weight_->dtype(), weight_->dims()) : nullptr;
    }
    Tensor& result = output->dtype() == widened_ ? empty(Type::FLOAT32, output->dims()) : view(*output);
    bool is_view = result.Holder() != output->Holder();
    outputs_.push_back({output, &result, is_view ? result.Holder().get() : nullptr});
    return &result;
  }

  std::vector<Tensor*> on_cpu(std::vector<Tensor*> outputs) {
    for (Tensor*& output : outputs) output = on_cpu(output);
    return outputs;
  }

  // Copies to the device each result that the kernel did not write there in place.
  void deliver(const phi::CustomContext& device) {
    for (auto [output, on_cpu, device_memory] : outputs_) {
      if (!on_cpu->Holder() || on_cpu->Holder().get() == device_memory) continue;
      Tensor result = output->dtype() == widened_ ? cast(*on_cpu, widened_) : *on_cpu;
      output->Resize(result.dims());
      device.Alloc(output, result.dtype());
      size_t size = output->numel() * phi::SizeOf(output->dtype());
      if (size) store(output->data(), result.data(), size);
    }
  }

 private:
  struct Output {
    Tensor *on_device, *on_cpu;
    phi::Allocation* device_memory;
  };

  Tensor& empty(Type type, const phi::DDim& shape) {
    return held_.emplace_back(std::shared_ptr<phi::Allocation>(), phi::DenseTensorMeta(type, shape));
  }

  // A CPU tensor on the same memory.
  Tensor& view(const Tensor& x) {
    auto& memory = x.Holder();
    if (!memory || !memory->ptr() || memory->place() == phi::CPUPlace()) return held_.emplace_back(x);
    auto same = std::make_shared<phi::Allocation>(untagged(memory->ptr()), memory->size(), phi::CPUPlace());
    return held_.emplace_back(same, x.meta());
  }

  Tensor cast(const Tensor& x, Type type) {
    using Cast = void (*)(const phi::DeviceContext&, const Tensor&, Type, Tensor*);
    auto& kernel = phi::KernelFactory::Instance().SelectKernel("cast", key(phi::Backend::CPU, x.dtype()));
    Tensor& result = empty(type, x.dims());
    kernel.GetVariadicKernelFn<Cast>()(cpu_, x, type, &result);
    return result;
  }

  phi::DeviceContext& cpu_;
  Type widened_;
  std::list<Tensor> held_;  // a list, since the kernel gets references into it
  std::vector<Output> outputs_;
  const Tensor* weight_ = nullptr;  // the first optional input
};

// One op in one dtype. Paddle wants a plain function, so each needs a type of its own for its state.
template <int Op, Type DataType, class... Parameters>
struct Kernel {
  static inline void (*cpu_kernel)(const phi::DeviceContext&, Parameters...);
  static inline Type widened = Type::UNDEFINED;

  static void run(const phi::CustomContext& device, Parameters... given) {
    phi::DeviceContext& cpu = *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
    Arguments arguments(cpu, widened);
    auto* generator = cpu.GetGenerator();
    unsigned mode = _mm_getcsr();
    cpu.SetGenerator(device.GetGenerator());
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
    // Braces, unlike a call's parentheses, evaluate from left to right.
    using Call = std::tuple<phi::DeviceContext&, std::decay_t<Parameters>...>;
    std::apply(cpu_kernel, Call{cpu, arguments.on_cpu(given)...});
    _mm_setcsr(mode);
    cpu.SetGenerator(generator);
    arguments.deliver(device);
  }

  static void add(const char* name) {
    auto& kernels = phi::KernelFactory::Instance().kernels()[name];
    auto found = kernels.find(key(phi::Backend::CPU, DataType));
    if (found == kernels.end() && (DataType == Type::FLOAT16 || DataType == Type::BFLOAT16)) {
      widened = DataType;
      found = kernels.find(key(phi::Backend::CPU, Type::FLOAT32));
    }
    if (found == kernels.end()) return;
    cpu_kernel = found->second.template GetVariadicKernelFn<decltype(cpu_kernel)>();

    phi::Backend backend = phi::TransToPhiBackend(phi::CustomPlace("mock", 0));
    phi::Kernel own(PHI_KERNEL(run), (void*)run);
    auto& signature = *own.mutable_args_def() = found->second.args_def();
    for (auto* tensors : {&signature.input_defs(), &signature.output_defs()}) {
      for (auto& tensor : *tensors) {
        tensor.SetBackend(backend);
        if (widened == DataType) tensor.SetDataType(DataType);
      }
    }
    kernels[key(backend, DataType)] = own;
  }
};

template <int Op, class... Parameters>
void add_in_every_dtype(const char* name) {
  [&]<int... Types>(std::integer_sequence<int, Types...>) {
    (Kernel<Op, Type(Types + 1), Parameters...>::add(name), ...);
  }(std::make_integer_sequence<int, int(Type::BFLOAT16)>());
}

// The op's name, and the parameters of its kernel in paddle/phi/kernels.
#define ADD_KERNEL(name, ...) add_in_every_dtype<__COUNTER__, __VA_ARGS__>(name)

void add_kernels() {
  using In = const Tensor&;
  using Maybe = const Optional&;
  using Out = Tensor*;
  using Sizes = const std::vector<int64_t>&;
  using Shape = const phi::IntArray&;
  using Number = const phi::Scalar&;

  // Paddle calls these without a fallback.
  ADD_KERNEL("full", Shape, Number, Type, Out);
  ADD_KERNEL("add", In, In, Out);
  ADD_KERNEL("fill", In, Number, Out);
  ADD_KERNEL("contiguous", In, Out);
  ADD_KERNEL("strided_copy", In, Sizes, Sizes, int64_t, Out);

  // These draw from the device's generator.
  ADD_KERNEL("uniform", Shape, Type, Number, Number, int, Out);
  ADD_KERNEL("gaussian", Shape, float, float, int, Type, Out);
  ADD_KERNEL("randint", int, int, Shape, Type, Out);
  ADD_KERNEL("dropout", In, Maybe, Number, bool, const std::string&, int, bool, Out, Out);

  // The fallback lacks these in half precision.
  ADD_KERNEL("matmul", In, In, bool, bool, Out);
  ADD_KERNEL("add_grad", In, In, In, int, Out, Out);
  ADD_KERNEL("layer_norm", In, Maybe, Maybe, float, int, Out, Out, Out);

  // Here the fallback differs from a GPU.
  ADD_KERNEL("layer_norm_grad", In, Maybe, Maybe, In, In, In, float, int, Out, Out, Out);
  ADD_KERNEL("embedding_grad", In, In, In, int64_t, Out);  // it leaves its result on the host
  ADD_KERNEL("split", In, Shape, Number, std::vector<Out>);  // so does this, in fleet's broadcast
  ADD_KERNEL("exp", In, Out);  // its exp(-inf) is a denormal, which `run` flushes to 0
  ADD_KERNEL("assign_raw", Maybe, Out);  // in a static graph it mixes up the two places
}

}  // namespace mock
