// The C interface of ort-training, which trains ONNX models. It is C99.
//
// Errors.    A function that can fail returns an ortt_status, and ortt_last_error then says why.
//            A call that fails changes nothing, and sets its resulting handles to NULL.
// Handles.   Each handle that a function gives you through its last parameters is yours to pass to
//            ortt_release. Handles may be released in any order: each keeps what it needs of
//            others.
// Pointers.  None may be NULL unless it is called optional. The library keeps none after a call,
//            apart from the memory of ortt_tensor_borrow and the contents of ortt_callbacks.
// Options.   A struct starts with its size, and grows only at its end. Fill it with its _init
//            function, and then change what you need. NULL stands for all the defaults.
// Threads.   Any thread may use any handle, and several at once if none changes it. Trainers and
//            on-device objects serve one call at a time. A session serves any number.
//
// Texts and paths are UTF-8, and end in a zero. Truth values are 0 and 1.
#ifndef ORTT_C_H_
#define ORTT_C_H_

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define ORTT_API __attribute__((visibility("default")))
#else
#define ORTT_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(readability-identifier-naming)

// ---- Errors and handles -------------------------------------------------------------------------

// A later release may add codes. Treat any but ORTT_OK as a failure.
typedef int32_t ortt_status;
enum {
  ORTT_OK = 0,
  ORTT_INVALID_ARGUMENT = 1,  // The call, a model, a checkpoint or the data breaks a rule.
  ORTT_OUT_OF_RANGE = 2,      // An index in the data, such as a label, lies outside its tensor.
  ORTT_UNSUPPORTED = 3,       // It is valid, but needs something that this library lacks.
  ORTT_OUT_OF_MEMORY = 4,
  ORTT_CANCELLED = 5,
  ORTT_FILE_ERROR = 6,       // A file cannot be opened, read or written.
  ORTT_BUSY = 7,             // The handle is in another call, on any thread.
  ORTT_CALLBACK_FAILED = 8,  // For your callbacks, when no other code fits.
  ORTT_INTERNAL_ERROR = 9
};

typedef struct ortt_tensor ortt_tensor;
typedef struct ortt_list ortt_list;
typedef struct ortt_token ortt_token;
typedef struct ortt_extensions ortt_extensions;
typedef struct ortt_model ortt_model;
typedef struct ortt_session ortt_session;
typedef struct ortt_pass ortt_pass;
typedef struct ortt_trainer ortt_trainer;
typedef struct ortt_ondevice_state ortt_ondevice_state;
typedef struct ortt_ondevice_session ortt_ondevice_session;

// The library's release, such as "0.1.0".
ORTT_API const char* ortt_version(void);

// The message of this thread's latest failure, or "". It lasts until this thread's next failure.
ORTT_API const char* ortt_last_error(void);

// Frees a handle of any type, which no call may still be using. NULL is allowed.
ORTT_API void ortt_release(void* handle);

// ---- Tensors ------------------------------------------------------------------------------------

// The numbers are ONNX's. A bool is a byte, and any but 0 is true.
typedef int32_t ortt_dtype;
enum {
  ORTT_FLOAT32 = 1,
  ORTT_UINT8 = 2,
  ORTT_INT8 = 3,
  ORTT_UINT16 = 4,
  ORTT_INT16 = 5,
  ORTT_INT32 = 6,
  ORTT_INT64 = 7,
  ORTT_BOOL = 9,
  ORTT_FLOAT16 = 10,
  ORTT_FLOAT64 = 11,
  ORTT_UINT32 = 12,
  ORTT_UINT64 = 13,
  ORTT_BFLOAT16 = 16
};

// Copies row-major elements. `bytes` must be exactly what the shape needs. An array of no entries
// may be NULL, here and elsewhere.
ORTT_API ortt_status ortt_tensor_create(ortt_dtype dtype, const int64_t* shape, size_t rank,
                                        const void* data, size_t bytes, ortt_tensor** tensor);

// The same without a copy. `data` must be aligned to the size of an element. The library never
// writes to it, and reads it only during a call that is given the tensor or a list that holds it.
// So between such calls you may fill it anew, and after the last you may free it. No result refers
// to it, and what the library keeps, such as a weight or the input of a pending pass, it copies.
ORTT_API ortt_status ortt_tensor_borrow(ortt_dtype dtype, const int64_t* shape, size_t rank,
                                        const void* data, size_t bytes, ortt_tensor** tensor);

// The pointers last as long as the tensor. Given NULL, these return 0 or NULL and set the message.
ORTT_API ortt_dtype ortt_tensor_dtype(const ortt_tensor* tensor);
ORTT_API size_t ortt_tensor_rank(const ortt_tensor* tensor);
ORTT_API const int64_t* ortt_tensor_shape(const ortt_tensor* tensor);
ORTT_API const void* ortt_tensor_data(const ortt_tensor* tensor);
ORTT_API size_t ortt_tensor_bytes(const ortt_tensor* tensor);

// ---- Lists --------------------------------------------------------------------------------------

// A list is the one container: for batches, results, names, notes and attributes. Each entry has a
// name, and a tensor, a text, a declaration or no value. Where only the order counts, the name is
// "".
ORTT_API ortt_status ortt_list_create(ortt_list** list);

// These append an entry. The list shares the tensor's elements, so you may release the tensor.
ORTT_API ortt_status ortt_list_add_name(ortt_list* list, const char* name);
ORTT_API ortt_status ortt_list_add_tensor(ortt_list* list, const char* name,
                                          const ortt_tensor* tensor);
ORTT_API ortt_status ortt_list_add_text(ortt_list* list, const char* name, const char* text);

// The results belong to the list, and last as long as it does. If the list, the entry or such a
// value is missing, these return 0 or NULL and set the message.
ORTT_API size_t ortt_list_size(const ortt_list* list);
ORTT_API const char* ortt_list_name(const ortt_list* list, size_t index);
ORTT_API const ortt_tensor* ortt_list_tensor(const ortt_list* list, size_t index);
ORTT_API const char* ortt_list_text(const ortt_list* list, size_t index);

// The index of the first entry with this name, or ORTT_NOT_FOUND, which the functions above accept.
#define ORTT_NOT_FOUND SIZE_MAX
ORTT_API size_t ortt_list_find(const ortt_list* list, const char* name);

// What a model declares about an input or an output. The rank is -1 if it is not declared, and a
// size is -1 if it may vary. A batch may leave out an input that `is_optional`.
ORTT_API ortt_status ortt_list_declaration(const ortt_list* list, size_t index, ortt_dtype* dtype,
                                           int64_t* rank, const int64_t** shape,
                                           int32_t* is_optional);

// ---- Cancelling ---------------------------------------------------------------------------------

// Each function that runs a model takes an optional token. Once the token is cancelled, which is
// for good, they return ORTT_CANCELLED before their next kernel. A step that has begun to change
// the weights finishes instead, and returns ORTT_OK.
ORTT_API ortt_status ortt_token_create(ortt_token** token);

// Any thread may call it at any time.
ORTT_API ortt_status ortt_token_cancel(ortt_token* token);

// ---- Operators of your own ----------------------------------------------------------------------

// What a callback is given. All of it, and `results`, lasts only until the callback returns. To
// keep a tensor, copy it with ortt_tensor_create: a list of yours would see a weight change. An
// input that is left out, or a gradient that does not exist, is an entry with no value.
typedef struct ortt_call {
  size_t size;
  const ortt_list* inputs;
  // An operator's numbers are int64 or float32 tensors of rank 0 or 1, and its strings are texts: a
  // list of strings is one entry for each. A PythonOp has its other arguments, as Python literals.
  const ortt_list* attributes;
  const ortt_list* outputs;    // In backward, the results of forward. Otherwise it is empty.
  const ortt_list* gradients;  // In backward, one for each output. At least one exists.
} ortt_call;

// Forward adds each output to `results`. Backward adds a gradient for each input, of that input's
// type and shape, or an entry with no value. `results` copies a tensor that borrows as it is added.
// A callback runs on the thread that called the library, so perhaps on several at once.
typedef ortt_status (*ortt_callback)(void* context, const ortt_call* call, ortt_list* results);

// Sets this thread's message and returns `status`. A callback fails with `return ortt_fail(...)`,
// or by returning the status of a call that failed. The call that ran it then returns the same.
ORTT_API ortt_status ortt_fail(ortt_status status, const char* message);

typedef struct ortt_callbacks {
  size_t size;
  void* context;
  ortt_callback forward;
  ortt_callback backward;
  // Optional. If the callbacks were added, it is called once, when no handle needs them any more.
  void (*release)(void* context);
  // For an operator. By default, each output has the type of the first input.
  const ortt_dtype* output_types;
  size_t output_type_count;
} ortt_callbacks;

ORTT_API ortt_status ortt_callbacks_init(ortt_callbacks* callbacks, size_t size);

ORTT_API ortt_status ortt_extensions_create(ortt_extensions** extensions);

// `name` is "domain::Name". Forward must give equal results for equal inputs. Backward is optional,
// and must give each gradient that training needs. Without a forward, it replaces the gradient of a
// built-in operator, such as "Round".
ORTT_API ortt_status ortt_extensions_add_operator(ortt_extensions* extensions, const char* name,
                                                  const ortt_callbacks* callbacks);

// Stands in for the torch.autograd.Function behind a PythonOp node. `name` is that of its class,
// with or without the module. Backward is optional, and a gradient with no value is Python's None.
ORTT_API ortt_status ortt_extensions_add_function(ortt_extensions* extensions, const char* name,
                                                  const ortt_callbacks* callbacks);

// ---- Models -------------------------------------------------------------------------------------

// A model never changes. `extensions` is optional. External data must lie inside the model's
// folder, so a model in memory can have none.
ORTT_API ortt_status ortt_model_load(const char* path, const ortt_extensions* extensions,
                                     ortt_model** model);
ORTT_API ortt_status ortt_model_load_memory(const void* data, size_t bytes,
                                            const ortt_extensions* extensions, ortt_model** model);

// The names of the weights that are trained by default.
ORTT_API ortt_status ortt_model_trainable(const ortt_model* model, ortt_list** names);

// ---- Sessions: forward and backward, for a loop with its own loss and optimizer -----------------

// Which statistics batch norm uses in training. Evaluation always uses the running ones.
enum {
  ORTT_BATCH_NORM_AS_EXPORTED = 0,
  ORTT_BATCH_NORM_FROZEN = 1,  // The running ones, which stay as they are.
  ORTT_BATCH_NORM_LIVE = 2     // The batch's, with which it updates the running ones.
};

// Its lists are optional, and only their names count.
typedef struct ortt_session_options {
  size_t size;
  // Names, or shell patterns such as "head.*". By default, all weights.
  const ortt_list* trainable;
  const ortt_list* frozen;     // Weights to leave out of `trainable`.
  const ortt_list* providers;  // From "cuda", "opencl" and "cpu", in order of preference.
  int32_t batch_norm;
  int32_t threads;  // 0 chooses the default number.
  uint64_t seed;    // For dropout, a new head and adapters.
  // The bytes that forward and backward may take beyond the weights and the inputs. 0 is no limit.
  int64_t memory_budget;
} ortt_session_options;

// `size` is the sizeof of your struct.
ORTT_API ortt_status ortt_session_options_init(ortt_session_options* options, size_t size);

// Backward gives the gradients of the trainable weights, and of the inputs that the optional
// `input_gradients` names.
ORTT_API ortt_status ortt_session_create(const ortt_model* model,
                                         const ortt_session_options* options,
                                         const ortt_list* input_gradients, ortt_session** session);

ORTT_API ortt_status ortt_session_inputs(const ortt_session* session, ortt_list** declarations);
ORTT_API ortt_status ortt_session_outputs(const ortt_session* session, ortt_list** declarations);

// Tensors go in by name, and are converted to the types that the model declares, unless that would
// change an integer or overflow a float. They come out sorted by name. Any number of passes may be
// pending.
ORTT_API ortt_status ortt_session_forward(ortt_session* session, const ortt_list* inputs,
                                          const ortt_token* token, ortt_list** outputs,
                                          ortt_pass** pass);

// Takes gradients for some of the outputs, and uses the weights as they were in forward. A weight
// or an input that none of them reaches gets zeros.
ORTT_API ortt_status ortt_session_backward(const ortt_session* session, const ortt_pass* pass,
                                           const ortt_list* output_gradients,
                                           const ortt_token* token, ortt_list** gradients);

// Without dropout, and with running batch-norm statistics.
ORTT_API ortt_status ortt_session_predict(const ortt_session* session, const ortt_list* inputs,
                                          const ortt_token* token, ortt_list** outputs);

// These cover the frozen weights and the statistics too. Any subset may be set.
ORTT_API ortt_status ortt_session_weights(const ortt_session* session, ortt_list** weights);
ORTT_API ortt_status ortt_session_set_weights(ortt_session* session, const ortt_list* weights);

// ---- Trainers: loss, gradients, optimizer and checkpoints ---------------------------------------

// Each is a mean over the batch. The two cross-entropies add the input "labels", and the others
// but the first add "target".
enum {
  ORTT_LOSS_OUTPUT = 0,         // The model's output is the loss. With a head, cross-entropy is.
  ORTT_LOSS_CROSS_ENTROPY = 1,  // Over the last axis. The label -100 is ignored.
  ORTT_LOSS_MSE = 2,
  ORTT_LOSS_L1 = 3,
  ORTT_LOSS_BCE_WITH_LOGITS = 4,
  ORTT_LOSS_NEXT_TOKEN = 5  // "labels" are not shifted, and by default are the model's own tokens.
};

// Both follow PyTorch's formulas.
enum { ORTT_OPTIMIZER_ADAMW = 0, ORTT_OPTIMIZER_SGD = 1 };

// How a new head gets one row from the tokens of an example.
enum {
  ORTT_POOLING_MEAN = 0,  // Over the tokens that "attention_mask" keeps.
  ORTT_POOLING_FIRST = 1,
  ORTT_POOLING_LAST = 2,
  ORTT_POOLING_NONE = 3  // It scores each token.
};

// How a float32 model multiplies. Weights, checkpoints and exports stay float32.
enum {
  ORTT_PRECISION_FLOAT32 = 0,
  ORTT_PRECISION_TF32 = 1,     // Only CUDA has it. Other providers use float32.
  ORTT_PRECISION_BFLOAT16 = 2  // In training, for products, convolutions and attention.
};

// Its pointers are optional.
typedef struct ortt_trainer_options {
  size_t size;
  int32_t loss;
  int32_t optimizer;
  // In place of `loss`: a model with one output of one element. Its inputs are matched by name to
  // the trained model's outputs and inputs, and the rest come from each batch.
  const ortt_model* loss_model;
  const char* output;  // What the loss reads. By default, the first output.

  // Those of the optimizer that is not chosen must keep their defaults.
  double adamw_beta1;         // 0.9
  double adamw_beta2;         // 0.999
  double adamw_epsilon;       // 1e-8
  double adamw_weight_decay;  // 0.01
  double sgd_momentum;        // 0
  double sgd_weight_decay;    // 0
  double max_gradient_norm;   // Over all gradients together. 0 does not clip.
  int32_t accumulation;       // An update takes the mean gradient of this many batches. 1

  int32_t pooling;
  // Replaces the last linear layer before `output`, or else adds one, with this many outputs. Its
  // weights are "head.weight" and "head.bias". 0 adds none.
  int64_t head;
  // Adds adapters of this rank to linear layers. Only they and the head are then trained, with any
  // weights that `trainable` names. 0 adds none.
  int64_t lora;
  // Patterns, or parts of names. By default, all layers but the last.
  const ortt_list* lora_targets;
  int64_t precision;
} ortt_trainer_options;

ORTT_API ortt_status ortt_trainer_options_init(ortt_trainer_options* options, size_t size);

enum { ORTT_DECAY_NONE = 0, ORTT_DECAY_LINEAR = 1, ORTT_DECAY_COSINE = 2 };

// The rate rises from 0 over the warm-up. A decay then brings it back to 0 at `total_steps`.
typedef struct ortt_schedule {
  size_t size;
  double learning_rate;  // 1e-3
  int64_t warmup_steps;
  int64_t total_steps;
  int64_t decay;
} ortt_schedule;

ORTT_API ortt_status ortt_schedule_init(ortt_schedule* schedule, size_t size);

// It starts with the default schedule.
ORTT_API ortt_status ortt_trainer_create(const ortt_model* model,
                                         const ortt_session_options* session_options,
                                         const ortt_trainer_options* options,
                                         ortt_trainer** trainer);
ORTT_API ortt_status ortt_trainer_set_schedule(ortt_trainer* trainer,
                                               const ortt_schedule* schedule);

// What a batch holds: the model's inputs, and then the loss's.
ORTT_API ortt_status ortt_trainer_inputs(const ortt_trainer* trainer, ortt_list** declarations);
ORTT_API ortt_status ortt_trainer_trainable(const ortt_trainer* trainer, ortt_list** names);

// What will not train as might be expected, as sentences that a program should show to its user.
ORTT_API ortt_status ortt_trainer_warnings(const ortt_trainer* trainer, ortt_list** texts);

// How many updates have been made, and the rate of the next.
ORTT_API ortt_status ortt_trainer_update_count(const ortt_trainer* trainer, int64_t* count);
ORTT_API ortt_status ortt_trainer_learning_rate(const ortt_trainer* trainer, double* rate);

// Updates the weights on every `accumulation`-th call. It fails if the loss is not finite.
ORTT_API ortt_status ortt_trainer_step(ortt_trainer* trainer, const ortt_list* batch,
                                       const ortt_token* token, double* loss);

// The gradients that a step would use for this batch, before clipping. It changes nothing.
ORTT_API ortt_status ortt_trainer_gradients(const ortt_trainer* trainer, const ortt_list* batch,
                                            const ortt_token* token, ortt_list** gradients);

// These run without dropout, and with running batch-norm statistics. In the first, `outputs` is
// optional, and a language model needs much less memory without it.
ORTT_API ortt_status ortt_trainer_evaluate(const ortt_trainer* trainer, const ortt_list* batch,
                                           const ortt_token* token, double* loss,
                                           ortt_list** outputs);
ORTT_API ortt_status ortt_trainer_predict(const ortt_trainer* trainer, const ortt_list* inputs,
                                          const ortt_token* token, ortt_list** outputs);

ORTT_API ortt_status ortt_trainer_weights(const ortt_trainer* trainer, ortt_list** weights);
ORTT_API ortt_status ortt_trainer_set_weights(ortt_trainer* trainer, const ortt_list* weights);

// A checkpoint restores the weights, the optimizer's state, the step, the schedule and the random
// state, into a trainer of the same model and options. `notes` are named texts of your own, and are
// optional. In memory, a checkpoint is the contents of its file, as a uint8 tensor.
ORTT_API ortt_status ortt_trainer_save(const ortt_trainer* trainer, const char* path,
                                       const ortt_list* notes);
ORTT_API ortt_status ortt_trainer_save_memory(const ortt_trainer* trainer, const ortt_list* notes,
                                              ortt_tensor** checkpoint);
ORTT_API ortt_status ortt_trainer_load(ortt_trainer* trainer, const char* path, ortt_list** notes);
ORTT_API ortt_status ortt_trainer_load_memory(ortt_trainer* trainer, const void* data, size_t bytes,
                                              ortt_list** notes);

// A safetensors file. With adapters, it has only what was trained.
ORTT_API ortt_status ortt_trainer_export_weights(const ortt_trainer* trainer, const char* path);

// The model with the present weights, for inference in any ONNX runtime. Adapters that are not
// merged into their layers' weights stay beside them.
ORTT_API ortt_status ortt_trainer_export_model(const ortt_trainer* trainer, const char* path,
                                               int32_t merge_adapters);

// ---- The files and the calls of onnxruntime-training's on-device API ----------------------------

// Seeds dropout and the other random operators of on-device sessions.
ORTT_API ortt_status ortt_ondevice_set_seed(int64_t seed);

// A state is the contents of an ODTC checkpoint. The sessions that are given it share it.
ORTT_API ortt_status ortt_ondevice_state_create(ortt_ondevice_state** state);
ORTT_API ortt_status ortt_ondevice_state_load(const char* path, ortt_ondevice_state** state);
ORTT_API ortt_status ortt_ondevice_state_load_memory(const void* data, size_t bytes,
                                                     ortt_ondevice_state** state);
ORTT_API ortt_status ortt_ondevice_state_save(const ortt_ondevice_state* state, const char* path,
                                              int32_t with_optimizer);
ORTT_API ortt_status ortt_ondevice_state_save_memory(const ortt_ondevice_state* state,
                                                     int32_t with_optimizer,
                                                     ortt_tensor** checkpoint);

// Without the optional `value`, the checkpoint becomes nominal: it holds names only.
ORTT_API ortt_status ortt_ondevice_state_add_parameter(ortt_ondevice_state* state, const char* name,
                                                       const ortt_tensor* value,
                                                       int32_t is_trainable);
ORTT_API ortt_status ortt_ondevice_state_parameter_names(const ortt_ondevice_state* state,
                                                         int32_t only_trainable, ortt_list** names);
ORTT_API ortt_status ortt_ondevice_state_parameter(const ortt_ondevice_state* state,
                                                   const char* name, ortt_tensor** value);
ORTT_API ortt_status ortt_ondevice_state_set_parameter(ortt_ondevice_state* state, const char* name,
                                                       const ortt_tensor* value);

// It fails for a frozen parameter, and before a session has been made.
ORTT_API ortt_status ortt_ondevice_state_gradient(const ortt_ondevice_state* state,
                                                  const char* name, ortt_tensor** gradient);

// A property is a text, or an int64 or float32 tensor of rank 0. Setting some keeps the others.
ORTT_API ortt_status ortt_ondevice_state_properties(const ortt_ondevice_state* state,
                                                    ortt_list** properties);
ORTT_API ortt_status ortt_ondevice_state_set_properties(ortt_ondevice_state* state,
                                                        const ortt_list* properties);

// The eval and optimizer models are optional. Of the options, only `threads` may be changed.
ORTT_API ortt_status ortt_ondevice_session_create(ortt_ondevice_state* state,
                                                  const char* training_path, const char* eval_path,
                                                  const char* optimizer_path,
                                                  const ortt_session_options* options,
                                                  ortt_ondevice_session** session);
ORTT_API ortt_status ortt_ondevice_session_create_memory(
    ortt_ondevice_state* state, const void* training_data, size_t training_bytes,
    const void* eval_data, size_t eval_bytes, const void* optimizer_data, size_t optimizer_bytes,
    const ortt_session_options* options, ortt_ondevice_session** session);

// Those of the training model, or else of the eval model.
ORTT_API ortt_status ortt_ondevice_session_input_names(const ortt_ondevice_session* session,
                                                       int32_t of_training, ortt_list** names);
ORTT_API ortt_status ortt_ondevice_session_output_names(const ortt_ondevice_session* session,
                                                        int32_t of_training, ortt_list** names);

// An input named "" is the model's input at the same position. Outputs are in the model's order.
// A training step adds to the gradients, unless it is the first or follows a reset.
ORTT_API ortt_status ortt_ondevice_session_train_step(ortt_ondevice_session* session,
                                                      const ortt_list* inputs,
                                                      const ortt_token* token, ortt_list** outputs);
ORTT_API ortt_status ortt_ondevice_session_eval_step(const ortt_ondevice_session* session,
                                                     const ortt_list* inputs,
                                                     const ortt_token* token, ortt_list** outputs);
ORTT_API ortt_status ortt_ondevice_session_reset_gradients(ortt_ondevice_session* session);
ORTT_API ortt_status ortt_ondevice_session_optimizer_step(ortt_ondevice_session* session);

ORTT_API ortt_status ortt_ondevice_session_learning_rate(const ortt_ondevice_session* session,
                                                         float* rate);
ORTT_API ortt_status ortt_ondevice_session_set_learning_rate(ortt_ondevice_session* session,
                                                             float rate);
ORTT_API ortt_status ortt_ondevice_session_set_linear_schedule(ortt_ondevice_session* session,
                                                               int64_t warmup_steps,
                                                               int64_t total_steps, float rate);
ORTT_API ortt_status ortt_ondevice_session_scheduler_step(ortt_ondevice_session* session);

// The parameters as one float32 vector, in the order of the training model's inputs.
ORTT_API ortt_status ortt_ondevice_session_vector_size(const ortt_ondevice_session* session,
                                                       int32_t only_trainable, int64_t* elements);
ORTT_API ortt_status ortt_ondevice_session_vector(const ortt_ondevice_session* session,
                                                  int32_t only_trainable, ortt_tensor** vector);
ORTT_API ortt_status ortt_ondevice_session_set_vector(ortt_ondevice_session* session,
                                                      int32_t only_trainable,
                                                      const ortt_tensor* vector);

// The eval model with the present parameters, and only these outputs.
ORTT_API ortt_status ortt_ondevice_session_export_model(const ortt_ondevice_session* session,
                                                        const char* path,
                                                        const ortt_list* output_names);

// NOLINTEND(readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif  // ORTT_C_H_
