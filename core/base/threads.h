// Keeps a forked child from waiting for threads that exist only in its parent.
#pragma once

namespace ortt {

// Returns `wanted`, or 1 in a process that was forked after this function had returned more than 1.
// OpenMP's threads do not survive a fork, and OpenMP would wait for them forever.
int UsableThreads(int wanted);

}  // namespace ortt
