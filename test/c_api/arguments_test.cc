// Tensors, lists, options and errors: what every part of the C API shares.
#include <cstring>
#include <thread>

#include "core/base/sanitizer.h"
#include "test/c_api/fixture.h"

namespace ortt::v1::c_test {
namespace {

constexpr const char* kScaling = R"(g (float[n] x) => (float[n] y) <float[2] w = {2, 3}> {
                                      y = Mul(x, w) })";

TEST(CTensor, CopiesOrBorrows) {
  Floats values = {1, 2, 3, 4, 5, 6};
  const Shape shape = {2, 3};
  const auto make = [&](auto function) {
    return Made<ortt_tensor>(function, ORTT_FLOAT32, shape.data(), 2, values.data(), 24);
  };
  const auto copy = make(ortt_tensor_create), borrowed = make(ortt_tensor_borrow);
  values[0] = 7;
  EXPECT_THAT(Read(copy), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(ortt_tensor_data(borrowed), values.data());
  ASSERT_EQ(ortt_tensor_rank(borrowed), 2U);
  EXPECT_EQ(Shape(ortt_tensor_shape(borrowed), ortt_tensor_shape(borrowed) + 2), shape);
}

TEST(CTensor, ChecksItsSizes) {
  const Floats values(4);
  for (const auto function : {ortt_tensor_create, ortt_tensor_borrow}) {
    Owned<ortt_tensor> tensor;
    const auto make = [&](ortt_dtype dtype, const Shape& shape, const void* data, size_t bytes) {
      return function(dtype, shape.data(), shape.size(), data, bytes, tensor.Out());
    };
    EXPECT_EQ(make(ORTT_FLOAT32, {}, values.data(), 4), ORTT_OK);
    EXPECT_EQ(make(ORTT_FLOAT32, {3, 0}, nullptr, 0), ORTT_OK);
    EXPECT_INVALID(make(ORTT_FLOAT32, {3}, values.data(), 16), "16 bytes cannot be a float32[3]");
    EXPECT_INVALID(make(ORTT_FLOAT32, {1}, values.data(), SIZE_MAX), "cannot have");
    EXPECT_INVALID(make(ORTT_FLOAT32, {-1}, values.data(), 4), "negative size");
    EXPECT_INVALID(make(ORTT_FLOAT32, {1LL << 32, 1LL << 32}, nullptr, 0), "too large");
    EXPECT_INVALID(make(ORTT_FLOAT32, {1}, nullptr, 4), "'data' is NULL");
    for (const ortt_dtype dtype : {-1, 0, 8, 999})
      EXPECT_STATUS(make(dtype, {1}, values.data(), 4), ORTT_UNSUPPORTED, "element type");
    const int64_t one = 1;
    EXPECT_INVALID(function(ORTT_UINT8, nullptr, 1, &one, 1, tensor.Out()), "'shape' is NULL");
    EXPECT_INVALID(function(ORTT_UINT8, &one, SIZE_MAX, &one, 1, tensor.Out()), "the limit is 64");
  }
}

TEST(CTensor, BorrowsOnlyAlignedMemory) {
  const Floats values(2);
  const char* const odd = reinterpret_cast<const char*>(values.data()) + 1;
  Owned<ortt_tensor> tensor;
  EXPECT_INVALID(ortt_tensor_borrow(ORTT_FLOAT32, nullptr, 0, odd, 4, tensor.Out()),
                 "aligned to 4");
  EXPECT_EQ(ortt_tensor_create(ORTT_FLOAT32, nullptr, 0, odd, 4, tensor.Out()), ORTT_OK);
}

TEST(CList, KeepsItsEntriesInPlaceAsItGrows) {
  const auto list = NameList({"bare"});
  Ok(ortt_list_add_text(list, "note", "short"));
  Ok(ortt_list_add_tensor(list, "x", CopyOf(Vector({1, 2}))));
  const char* const text = ortt_list_text(list, 1);
  const ortt_tensor* const tensor = ortt_list_tensor(list, ortt_list_find(list, "x"));
  for (int count = 0; count < 200; ++count) Ok(ortt_list_add_tensor(list, text, tensor));
  EXPECT_STREQ(text, "short");
  EXPECT_THAT(Read(tensor), ElementsAre(1, 2));
  EXPECT_EQ(ortt_list_size(list), 203U);

  EXPECT_EQ(ortt_list_tensor(list, 0), nullptr);
  EXPECT_THAT(ortt_last_error(), HasSubstr("'bare', has no tensor"));
  EXPECT_EQ(ortt_list_text(list, 2), nullptr);
  EXPECT_EQ(ortt_list_name(list, 203), nullptr);
  EXPECT_THAT(ortt_last_error(), HasSubstr("a list of 203 has no entry 203"));
  EXPECT_EQ(ortt_list_find(list, "absent"), ORTT_NOT_FOUND);
  EXPECT_EQ(ortt_list_tensor(list, ORTT_NOT_FOUND), nullptr);
}

// Calls a function with zeros and null pointers, with and without room for its results.
template <typename Result, typename... Args>
void ExpectRefusalOfNulls(Result (*function)(Args...)) {
  std::array<void*, sizeof...(Args)> room{};
  for (const bool has_room : {false, true}) {
    size_t next = 0;
    const auto argument = [&]<typename T>(T) {
      using Pointee = std::remove_pointer_t<T>;
      constexpr bool kIsResult = std::is_pointer_v<T> && std::is_scalar_v<Pointee>;
      if constexpr (kIsResult && !std::is_const_v<Pointee>) {
        auto* const place = static_cast<void*>(&room.at(next++));
        if (has_room) return static_cast<T>(place);
      }
      return T{};
    };
    ortt_fail(ORTT_OK, "");
    const Result result = function(argument(Args{})...);
    EXPECT_THAT(ortt_last_error(), HasSubstr("is NULL")) << typeid(function).name();
    if constexpr (std::is_same_v<Result, ortt_status>) {
      const bool is_accessor = sizeof...(Args) == 1 && result == 0;
      EXPECT_TRUE(result == ORTT_INVALID_ARGUMENT || is_accessor) << typeid(function).name();
    }
  }
}

TEST(CErrors, NullIsRefusedEverywhere) {
  const auto each = [](auto... functions) { (ExpectRefusalOfNulls(functions), ...); };
  each(ortt_tensor_dtype, ortt_tensor_rank, ortt_tensor_shape, ortt_tensor_data, ortt_tensor_bytes,
       ortt_list_add_name, ortt_list_add_tensor, ortt_list_add_text, ortt_list_size, ortt_list_name,
       ortt_list_tensor, ortt_list_text, ortt_list_find, ortt_list_declaration, ortt_token_cancel,
       ortt_callbacks_init, ortt_extensions_add_operator, ortt_extensions_add_function,
       ortt_model_load, ortt_model_trainable);
  each(ortt_session_options_init, ortt_session_create, ortt_session_inputs, ortt_session_outputs,
       ortt_session_forward, ortt_session_backward, ortt_session_predict, ortt_session_weights,
       ortt_session_set_weights);
  each(ortt_trainer_options_init, ortt_schedule_init, ortt_trainer_create,
       ortt_trainer_set_schedule, ortt_trainer_inputs, ortt_trainer_trainable,
       ortt_trainer_warnings, ortt_trainer_update_count, ortt_trainer_learning_rate,
       ortt_trainer_step, ortt_trainer_gradients, ortt_trainer_evaluate, ortt_trainer_predict,
       ortt_trainer_weights, ortt_trainer_set_weights, ortt_trainer_save, ortt_trainer_save_memory,
       ortt_trainer_load, ortt_trainer_load_memory, ortt_trainer_export_weights,
       ortt_trainer_export_model);
  each(ortt_ondevice_state_load, ortt_ondevice_state_save, ortt_ondevice_state_save_memory,
       ortt_ondevice_state_add_parameter, ortt_ondevice_state_parameter_names,
       ortt_ondevice_state_parameter, ortt_ondevice_state_set_parameter,
       ortt_ondevice_state_gradient, ortt_ondevice_state_properties,
       ortt_ondevice_state_set_properties, ortt_ondevice_session_create,
       ortt_ondevice_session_create_memory, ortt_ondevice_session_input_names,
       ortt_ondevice_session_output_names, ortt_ondevice_session_train_step,
       ortt_ondevice_session_eval_step, ortt_ondevice_session_reset_gradients,
       ortt_ondevice_session_optimizer_step, ortt_ondevice_session_learning_rate,
       ortt_ondevice_session_set_learning_rate, ortt_ondevice_session_set_linear_schedule,
       ortt_ondevice_session_scheduler_step, ortt_ondevice_session_vector_size,
       ortt_ondevice_session_vector, ortt_ondevice_session_set_vector,
       ortt_ondevice_session_export_model);
  for (const ortt_status status :
       {ortt_list_create(nullptr), ortt_token_create(nullptr), ortt_extensions_create(nullptr),
        ortt_ondevice_state_create(nullptr), ortt_model_load_memory("", 0, nullptr, nullptr)}) {
    EXPECT_EQ(status, ORTT_INVALID_ARGUMENT);
  }
  ortt_release(nullptr);
}

TEST(CErrors, NameTheArgumentAndLeaveNoResult) {
  const auto session = Made<ortt_session>(ortt_session_create, ModelOf(kScaling), nullptr, nullptr);
  const auto inputs = ListOf({{"x", Vector({1, 2})}});
  ortt_list* outputs = inputs;
  auto* pass = reinterpret_cast<ortt_pass*>(outputs);
  EXPECT_INVALID(ortt_session_forward(session, nullptr, nullptr, &outputs, &pass),
                 "'inputs' is NULL");
  EXPECT_EQ(outputs, nullptr);
  EXPECT_EQ(pass, nullptr);
  EXPECT_INVALID(ortt_session_forward(session, inputs, nullptr, nullptr, &pass),
                 "'outputs' is NULL");
  EXPECT_INVALID(ortt_list_add_tensor(inputs, "y", nullptr), "'tensor' is NULL");
  const auto* const mistaken = reinterpret_cast<ortt_token*>(static_cast<ortt_list*>(inputs));
  EXPECT_INVALID(ortt_session_predict(session, inputs, mistaken, &outputs),
                 "'token' is a handle of another type");
  EXPECT_INVALID(ortt_session_predict(session, NameList({"x"}), nullptr, &outputs),
                 "has no tensor");
  Ok(ortt_list_add_tensor(inputs, "x", ortt_list_tensor(inputs, 0)));
  EXPECT_INVALID(ortt_session_predict(session, inputs, nullptr, &outputs), "has 'x' twice");
}

TEST(CErrors, HaveACodeForEachCause) {
  Owned<ortt_model> model;
  EXPECT_STATUS(ortt_model_load("no/such.onnx", nullptr, model.Out()), ORTT_FILE_ERROR,
                "no/such.onnx: cannot be opened");
  EXPECT_INVALID(ortt_model_load_memory("junk", 4, nullptr, model.Out()), "not an ONNX model");
  const auto predict = [](const std::string& nodes, int64_t number) {
    const auto loaded = ModelOf("g (float[1] x, int64[1] i) => (float[n] y) { " + nodes + " }");
    const auto inputs = ListOf({{"x", Vector({1})}, {"i", {{1}, std::vector{number}}}});
    Owned<ortt_session> session;
    const ortt_status status = ortt_session_create(loaded, nullptr, nullptr, session.Out());
    return status ? status
                  : ortt_session_predict(session, inputs, nullptr, Owned<ortt_list>().Out());
  };
  EXPECT_STATUS(predict("y = my.Unknown(x)", 0), ORTT_UNSUPPORTED, "my::Unknown has no kernel");
  EXPECT_STATUS(predict("y = Gather(x, i)", 5), ORTT_OUT_OF_RANGE, "5");
  if (kIsSanitized) return;  // The sanitizer ends the process instead of failing to allocate.
  EXPECT_STATUS(predict("y = Expand(x, i)", 1LL << 55), ORTT_OUT_OF_MEMORY, "out of memory");
}

TEST(CErrors, EachThreadHasItsOwnMessage) {
  EXPECT_EQ(ortt_fail(ORTT_BUSY, "mine"), ORTT_BUSY);
  std::thread([] {
    EXPECT_STREQ(ortt_last_error(), "");
    EXPECT_INVALID(ortt_token_cancel(nullptr), "NULL");
  }).join();
  EXPECT_STREQ(ortt_last_error(), "mine");
}

// Programs that are already compiled depend on these.
static_assert(sizeof(void*) != 8 || offsetof(ortt_session_options, memory_budget) == 48);
static_assert(sizeof(void*) != 8 || offsetof(ortt_trainer_options, lora_targets) == 112);
static_assert(sizeof(void*) != 8 || offsetof(ortt_trainer_options, precision) == 120);
static_assert(sizeof(void*) != 8 || offsetof(ortt_schedule, decay) == 32);
static_assert(sizeof(void*) != 8 || offsetof(ortt_callbacks, output_type_count) == 48);
static_assert(sizeof(void*) != 8 || offsetof(ortt_call, gradients) == 32);

TEST(COptions, ShorterStructGetsTheDefaultsForTheRest) {
  constexpr size_t kSize = offsetof(ortt_trainer_options, adamw_beta1);
  // On the heap, where a sanitizer sees any access past its end.
  std::vector<std::byte> memory(kSize);
  auto* const shorter = reinterpret_cast<ortt_trainer_options*>(memory.data());
  Ok(ortt_trainer_options_init(shorter, kSize));
  auto whole = Defaults(ortt_trainer_options_init);
  whole.loss = ORTT_LOSS_MSE;
  std::memcpy(&memory[offsetof(ortt_trainer_options, loss)], &whole.loss, sizeof(whole.loss));
  const auto checkpoint = [](const ortt_trainer_options* options) {
    const auto trainer =
        Made<ortt_trainer>(ortt_trainer_create, ModelOf(kScaling), nullptr, options);
    Step(trainer, ListOf({{"x", Vector({1, 2})}, {"target", Vector({0, 0})}}));
    return CheckpointOf(trainer);
  };
  EXPECT_EQ(checkpoint(shorter), checkpoint(&whole));
}

TEST(COptions, LongerStructWorksUntilANewFieldIsSet) {
  struct {
    ortt_session_options known;
    int64_t newer = 9;
  } options;
  Ok(ortt_session_options_init(&options.known, sizeof(options)));
  const auto model = ModelOf(kScaling);
  Owned<ortt_session> session;
  EXPECT_EQ(ortt_session_create(model, &options.known, nullptr, session.Out()), ORTT_OK);
  options.newer = 1;
  EXPECT_STATUS(ortt_session_create(model, &options.known, nullptr, session.Out()),
                ORTT_UNSUPPORTED, "newer than this library");
  for (const size_t size : {size_t{0}, size_t{13}, SIZE_MAX - 7}) {
    options.known.size = size;
    EXPECT_INVALID(ortt_session_create(model, &options.known, nullptr, session.Out()), "_init");
    EXPECT_INVALID(ortt_session_options_init(&options.known, size), "cannot have the size");
  }
}

TEST(COptions, BadValuesAreNamed) {
  const auto model = ModelOf(kScaling);
  const auto nowhere = NameList({"abacus"});
  using S = ortt_session_options;
  using T = ortt_trainer_options;
  const std::vector<std::pair<std::function<void(S&, T&)>, std::string>> cases = {
      {[](S&, T& t) { t.loss = 6; }, "'loss' must be from 0 to 5, not 6"},
      {[](S&, T& t) { t.optimizer = -1; }, "'optimizer' must be from 0 to 1, not -1"},
      {[](S&, T& t) { t.pooling = 4; }, "'pooling'"},
      {[](S&, T& t) { t.precision = 3; }, "'precision' must be from 0 to 2, not 3"},
      {[](S& s, T&) { s.batch_norm = 3; }, "'batch_norm'"},
      {[](S& s, T&) { s.threads = -2; }, "-2 threads"},
      {[](S& s, T&) { s.memory_budget = -1; }, "budget"},
      {[](S&, T& t) { t.accumulation = 0; }, "accumulation"},
      {[](S&, T& t) { t.adamw_beta2 = 1; }, "beta2"},
      {[](S&, T& t) { t.sgd_momentum = 0.9; }, "an option of SGD is set"},
      {[](S&, T& t) { t.optimizer = ORTT_OPTIMIZER_SGD, t.adamw_beta1 = 0; }, "of AdamW is set"},
      {[](S&, T& t) { t.head = -1; }, "head"},
      {[](S&, T& t) { t.lora = -1; }, "rank"},
      {[](S&, T& t) { t.output = "z"; }, "'z'"},
      {[&](S&, T& t) { t.loss_model = model; }, "both 'loss' and 'loss_model'"},
      {[&](S& s, T&) { s.frozen = nowhere; }, "'abacus' matches none"},
      {[&](S& s, T&) { s.providers = nowhere; }, "no provider named 'abacus'"},
  };
  for (const auto& [spoil, message] : cases) {
    S session = Defaults(ortt_session_options_init);
    T options = Defaults(ortt_trainer_options_init);
    options.loss = ORTT_LOSS_MSE;
    spoil(session, options);
    EXPECT_INVALID(ortt_trainer_create(model, &session, &options, Owned<ortt_trainer>().Out()),
                   message);
  }
}

}  // namespace
}  // namespace ortt::v1::c_test
