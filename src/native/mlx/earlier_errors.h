// How a task learns that MLX has had an error on its stream.
//
// The stream runs on after one, with an output that was never written. It keeps the error, but only
// until the main thread next queues a task, which takes the error off and throws it. So the task
// looks at the stream, and then at the thread that evaluates.
#pragma once

#include <exception>

#include "mlx/abi.h"
#include "mlx/outcome.h"

namespace nuvec::mlx {

// This thread's number with the system.
long own_thread_id();

// On a stream's thread: fails `outcome` if there has been an error. Gives that error, if it was
// still on the stream, to be thrown again at the end of the task.
std::exception_ptr note_earlier_error(Stream stream, Outcome &outcome);

}  // namespace nuvec::mlx
