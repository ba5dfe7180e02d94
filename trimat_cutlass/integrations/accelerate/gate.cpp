// A dispatcher kernel that spares small calls the trip through Python. It only passes on what the Python
// kernel below it would pass on too, so results are the same with it and without. _gate.py builds it.
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace {

constexpr auto kSelect = c10::DispatchKey::BackendSelect;  // which sees the calls of all backends

struct Rule {
  int32_t first, second;  // the positions of two tensors among the arguments
  int32_t is_product;     // whether `least` counts multiply-adds, or else the entries of either tensor
  int32_t single_only;    // whether only float32 and complex64 can gain
  double least;
  uint64_t plain_keys;        // of a call that no mode, transform or subclass has a part in
  int64_t *small, *of_dtype;  // the report's counters
  // For LU's steps, as in is_small_lu_step of _speed.py.
  int64_t orders[3], least_for[3];
};

struct Gate final : c10::OperatorKernel {
  Gate(Rule rule, c10::DispatchKey key, c10::SafeKernelFunction pytorchs)
      : rule(rule), key(key), pytorchs(std::move(pytorchs)) {}

  Rule rule;
  c10::DispatchKey key;
  c10::SafeKernelFunction pytorchs;
  std::optional<c10::SafeKernelFunction> ours;

  // The counter of the reason to pass the call on, or null.
  int64_t* reason(const at::Tensor& a, const at::Tensor& b) const {
    const double x = a.numel(), y = b.numel();
    if ((rule.is_product ? x * y : std::max(x, y)) < rule.least) return rule.small;
    if (rule.orders[0] && a.dim() > 1) {
      const int64_t order = std::max(a.size(-2), a.size(-1));
      const double solved = rule.first == rule.second ? 0 : y;
      if (solved && solved < rule.least && x <= rule.least) return rule.small;
      for (int i = 0; i < 3 && solved * order <= 2 * x; ++i) {
        if (order <= rule.orders[i]) return x < rule.least_for[i] ? rule.small : nullptr;
      }
    }
    if (rule.is_product && (b.dim() < 2 || a.const_data_ptr() == b.const_data_ptr())) return nullptr;
    if (rule.single_only && a.scalar_type() != at::kFloat && a.scalar_type() != at::kComplexFloat)
      return rule.of_dtype;
    return rule.is_product && x * b.size(-1) < rule.least ? rule.small : nullptr;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const c10::DispatchKeySet plain(c10::DispatchKeySet::RAW, rule.plain_keys);
    if (keys == plain) {
      const auto arguments = stack->end() - op.schema().arguments().size();
      int64_t* const counter = reason(arguments[rule.first].toTensor(), arguments[rule.second].toTensor());
      if (!counter) return ours->callBoxed(op, keys, stack);
      __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
    } else if (key != kSelect || keys.has_all(plain)) {
      return ours->callBoxed(op, keys, stack);
    }
    // With a kernel at BackendSelect, the backend's own kernel may change at any time.
    if (plain.has(kSelect)) return op.redispatchBoxed(keys.remove(key).remove(kSelect), stack);
    pytorchs.callBoxed(op, keys, stack);
  }
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// Before our Python kernel is registered. Null if it fails, as an exception cannot cross ctypes.
extern "C" Gate* trimat_gate_new(const char* name, const char* overload, int key, const Rule* rule) try {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  return new Gate(*rule, c10::DispatchKey(key), op.getComputedKernelForDispatchKey(c10::DispatchKey(key)));
} catch (...) {
  return nullptr;
}

// After it. The gate takes that kernel's place and its description, and now belongs to the dispatcher.
extern "C" c10::RegistrationHandleRAII* trimat_gate_register(Gate* gate) try {
  std::unique_ptr<Gate> owned(gate);
  const c10::OperatorHandle op = gate->pytorchs.opHandle();
  const c10::DispatchKey key = gate->key;
  const std::string description = gate->ours.emplace(op.getComputedKernelForDispatchKey(key)).debug();
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard of_overriding(&silence);
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::move(owned));
  return new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, description));
} catch (...) {
  return nullptr;
}

extern "C" void trimat_gate_remove(c10::RegistrationHandleRAII* registration) { delete registration; }
