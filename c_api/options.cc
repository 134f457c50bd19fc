// A field that is added to a struct goes at its end, leaves no padding, and is 0 by default. Then a
// library that lacks the field can tell whether the caller has set it.
#include "c_api/options.h"

#include <algorithm>
#include <cstring>

#include "c_api/lists.h"

namespace ortt::c_api {
namespace {

template <typename T>
constexpr T kDefaults = {};

template <>
constexpr ortt_trainer_options kDefaults<ortt_trainer_options> = {
    .adamw_beta1 = v1::AdamW().beta1,
    .adamw_beta2 = v1::AdamW().beta2,
    .adamw_epsilon = v1::AdamW().epsilon,
    .adamw_weight_decay = v1::AdamW().weight_decay,
    .accumulation = 1,
};

template <>
constexpr ortt_schedule kDefaults<ortt_schedule> = {.learning_rate = v1::Schedule().learning_rate};

// Any other size would cut a field in two, or has never been set.
void CheckStructSize(size_t size) {
  constexpr size_t kLargest = 4096;
  ORTT_CHECK(size > 0 && size <= kLargest && size % sizeof(size_t) == 0,
             "a struct cannot have the size {}. Call its _init function with its sizeof", size);
}

template <typename T>
ortt_status InitStruct(T* options, size_t size) {
  return Guard([&] {
    ORTT_CHECK(options, "the struct to fill is NULL");
    CheckStructSize(size);
    T defaults = kDefaults<T>;
    defaults.size = size;
    std::memset(options, 0, size);
    std::memcpy(options, &defaults, std::min(size, sizeof(T)));
  });
}

template <typename T>
T Completed(const T* given) {
  T options = kDefaults<T>;
  if (!given) return options;
  size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  CheckStructSize(size);
  const std::string_view bytes(reinterpret_cast<const char*>(given), size);
  if (bytes.find_first_not_of('\0', sizeof(T)) != std::string_view::npos) {
    Fail<ErrorKind::kUnsupported>("an option is set that is newer than this library, release {}",
                                  ortt_version());
  }
  std::memcpy(&options, given, std::min(size, sizeof(T)));
  return options;
}

// The C constants have the numbers of the C++ enumerators, from 0 to `kLast`.
template <auto kLast, int kLastInC>
auto Choice(int64_t number, const char* name) {
  static_assert(static_cast<int>(kLast) == kLastInC);
  ORTT_CHECK(number >= 0 && number <= kLastInC, "the option '{}' must be from 0 to {}, not {}",
             name, kLastInC, number);
  return static_cast<decltype(kLast)>(number);
}

auto AdamFields(const ortt_trainer_options& options) {
  return std::tuple(options.adamw_beta1, options.adamw_beta2, options.adamw_epsilon,
                    options.adamw_weight_decay);
}

}  // namespace

v1::SessionOptions OptionsOf(const ortt_session_options* options) {
  const auto [size, trainable, frozen, providers, batch_norm, threads, seed, memory_budget] =
      Completed(options);
  v1::SessionOptions result = {
      .batch_norm = Choice<v1::BatchNorm::kLive, ORTT_BATCH_NORM_LIVE>(batch_norm, "batch_norm"),
      .seed = seed,
      .threads = threads,
      .memory_budget = memory_budget,
  };
  if (trainable) result.trainable = ORTT_ARG(trainable).Names();
  if (frozen) result.frozen = ORTT_ARG(frozen).Names();
  if (providers) result.providers = ORTT_ARG(providers).Names();
  return result;
}

v1::TrainerOptions OptionsOf(const ortt_trainer_options* options) {
  const ortt_trainer_options given = Completed(options);
  v1::TrainerOptions result = {
      .loss = Choice<v1::Loss::kNextToken, ORTT_LOSS_NEXT_TOKEN>(given.loss, "loss"),
      .output = given.output ? given.output : "",
      .optimizer = v1::AdamW{given.adamw_beta1, given.adamw_beta2, given.adamw_epsilon,
                             given.adamw_weight_decay},
      .accumulation = given.accumulation,
      .max_gradient_norm = given.max_gradient_norm,
      .head = given.head,
      .pooling = Choice<v1::Pooling::kNone, ORTT_POOLING_NONE>(given.pooling, "pooling"),
      .lora = given.lora,
      .precision =
          Choice<v1::Precision::kBFloat16, ORTT_PRECISION_BFLOAT16>(given.precision, "precision"),
  };
  if (Choice<1, ORTT_OPTIMIZER_SGD>(given.optimizer, "optimizer") == ORTT_OPTIMIZER_SGD) {
    ORTT_CHECK(AdamFields(given) == AdamFields(kDefaults<ortt_trainer_options>),
               "an option of AdamW is set, but 'optimizer' is ORTT_OPTIMIZER_SGD");
    result.optimizer = v1::Sgd{given.sgd_momentum, given.sgd_weight_decay};
  } else {
    ORTT_CHECK(given.sgd_momentum == 0 && given.sgd_weight_decay == 0,
               "an option of SGD is set, but 'optimizer' is not ORTT_OPTIMIZER_SGD");
  }
  if (const ortt_model* const loss_model = given.loss_model) {
    ORTT_CHECK(given.loss == ORTT_LOSS_OUTPUT, "the options set both 'loss' and 'loss_model'");
    result.loss = ORTT_ARG(loss_model);
  }
  if (const ortt_list* const lora_targets = given.lora_targets)
    result.lora_targets = ORTT_ARG(lora_targets).Names();
  return result;
}

v1::Schedule OptionsOf(const ortt_schedule* schedule) {
  const ortt_schedule given = Completed(schedule);
  return {given.learning_rate, given.warmup_steps,
          Choice<v1::Decay::kCosine, ORTT_DECAY_COSINE>(given.decay, "decay"), given.total_steps};
}

ortt_callbacks OptionsOf(const ortt_callbacks* callbacks) { return Completed(callbacks); }

}  // namespace ortt::c_api

using namespace ortt::c_api;

ortt_status ortt_session_options_init(ortt_session_options* options, size_t size) {
  return InitStruct(options, size);
}

ortt_status ortt_trainer_options_init(ortt_trainer_options* options, size_t size) {
  return InitStruct(options, size);
}

ortt_status ortt_schedule_init(ortt_schedule* schedule, size_t size) {
  return InitStruct(schedule, size);
}

ortt_status ortt_callbacks_init(ortt_callbacks* callbacks, size_t size) {
  return InitStruct(callbacks, size);
}
