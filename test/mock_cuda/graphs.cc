// The driver's stream capture and graphs, as our provider calls them.
#include <cuda.h>

#include <algorithm>

#include "test/mock_cuda/card.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace ortt::mock {

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = reinterpret_cast<CUstream>(new char);
  return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// The default stream cannot be captured.
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const bool starts = stream && mode == CU_STREAM_CAPTURE_MODE_RELAXED &&
                      Locked()->recordings.try_emplace(stream).second;
  return starts ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const auto recording = Locked()->recordings.extract(stream);
  if (!recording) return CUDA_ERROR_ILLEGAL_STATE;
  return *graph = reinterpret_cast<CUgraph>(new Card::Graph(recording.mapped())), CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) {
  *runnable =
      reinterpret_cast<CUgraphExec>(new Card::Graph(*reinterpret_cast<Card::Graph*>(graph)));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  ++Locked()->calls["cuGraphLaunch"];
  const auto run = [runnable] {
    return std::ranges::all_of(*reinterpret_cast<Card::Graph*>(runnable),
                               [](const auto& work) { return work(); });
  };
  return Queue(stream, run) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuGraphDestroy(CUgraph graph) {
  return delete reinterpret_cast<Card::Graph*>(graph), CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec runnable) {
  return delete reinterpret_cast<Card::Graph*>(runnable), CUDA_SUCCESS;
}

}  // extern "C"

}  // namespace ortt::mock
// NOLINTEND(readability-identifier-naming)
