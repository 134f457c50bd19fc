// Keeps a forked process from waiting for threads that stayed with its parent.
#pragma once

namespace ortt {

// `wanted`; or 1 in a process that was forked after this had allowed more. OpenMP's pool does not
// survive a fork, and does not notice.
int UsableThreads(int wanted);

}  // namespace ortt
