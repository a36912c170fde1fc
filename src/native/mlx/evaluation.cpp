// Evaluates arrays, and raises if they rest on a call that has failed.
#include "mlx/python.h"

#include <dlfcn.h>

#include "mlx/backend.h"
#include "mlx/earlier_errors.h"
#include "mlx/graph.h"

namespace nuvec::mlx {
namespace {

// A call that waits looks for an objection every 20 ms.
constexpr std::chrono::milliseconds TIME_TO_STOP{250};

// The GIL owns these.
PyTypeObject *array_type;
PyObject *describe_thread;
const Exceptions *(*own_exceptions)();

thread_local const auto this_thread = std::make_shared<Thread>(Thread{own_thread_id()});
// This thread's evaluations that have not succeeded, and whose errors have not been raised.
thread_local Outcomes queued;

// While it lasts, the streams can see whether MLX raises an error in this thread.
class InsideMlx {
public:
    explicit InsideMlx(const Sources &sources) {
        evaluating = sources;
        Lock lock(shared.mutex);
        this_thread->exceptions = own_exceptions ? own_exceptions() : nullptr;
    }
    InsideMlx(const InsideMlx &) = delete;
    ~InsideMlx() {
        evaluating = nullptr;
        Lock lock(shared.mutex);
        this_thread->exceptions = nullptr;
    }
};

// Looks where MLX does. Returns false with an exception set.
template <typename Visit> bool for_each_array(PyObject *tree, const Visit &visit) {
    if (PyObject_TypeCheck(tree, array_type)) {
        if (const Array &array = inside<Array>(tree)) visit(array);
        return true;
    }
    bool is_list = PyList_Check(tree), is_dict = PyDict_Check(tree), is_fine = true;
    if (!is_list && !is_dict && !PyTuple_Check(tree)) return true;
    if (Py_EnterRecursiveCall(" in a tree of arrays")) return false;
    Py_ssize_t at = 0;
    if (is_dict)
        for (PyObject *value; is_fine && PyDict_Next(tree, &at, nullptr, &value);)
            is_fine = for_each_array(value, visit);
    else
        for (; is_fine && at < Py_SIZE(tree); at++)
            is_fine = for_each_array((is_list ? PyList_GetItem : PyTuple_GetItem)(tree, at), visit);
    Py_LeaveRecursiveCall();
    return is_fine;
}

// Null with an exception set.
std::shared_ptr<Outcome> new_outcome() {
    auto outcome = std::make_shared<Outcome>();
    outcome->thread = this_thread;
    PyObject *description = PyObject_CallNoArgs(describe_thread);
    const char *threads;
    Py_ssize_t length;
    int is_daemon;
    bool is_read =
        description && PyArg_ParseTuple(description, "y#p", &threads, &length, &is_daemon);
    if (is_read) {
        std::memcpy(&outcome->threads, threads, std::min<size_t>(length, sizeof outcome->threads));
        outcome->is_owed = !is_daemon;
    }
    Py_XDECREF(description);
    return is_read ? outcome : nullptr;
}

// The first error among them, which the program is about to get. Empty if there is none.
std::string take_error(const Outcomes &outcomes) {
    Lock lock(shared.mutex);
    Outcome *failed = first_failed(outcomes);
    if (failed) failed->was_raised = true;
    return failed ? failed->error : "";
}

// If Ctrl-C has ended the call, its KeyboardInterrupt comes in place of the error.
PyObject *raise(const std::string &error) {
    if (PyErr_CheckSignals() == 0) PyErr_Format(PyExc_RuntimeError, "%s", error.c_str());
    return nullptr;
}

void tidy_queued() {
    Lock lock(shared.mutex);
    const Outcome *kept = nullptr;  // One error is enough for mx.synchronize.
    auto is_needless = [&](const std::shared_ptr<Outcome> &it) {
        if (!kept && !it->error.empty() && !it->was_raised) kept = it.get();
        return !it->unfinished && it.get() != kept;
    };
    queued.erase(std::remove_if(queued.begin(), queued.end(), is_needless), queued.end());
}

// The other ranks wait for these calls. Left alone, they would pair with this rank's next ones.
void give_up_calls(const Graph &graph, const std::string &why) {
    std::vector<std::shared_ptr<Backend>> backends;
    for (auto &weak : graph.calls)
        if (Array call = weak.lock(); call && call->status == Status::unscheduled)
            if (auto backend = Backend::of(*group_of_call(*call))) backends.push_back(backend);
    WithoutGil unlocked;
    for (auto &backend : backends) backend->give_up(why);
}

// MLX does not say which array its error is of, so that ends all of this thread's unfinished calls.
// Each puts the rank that it was waiting for into its error. Gives the fullest account of `why`.
std::string stop_calls(const Outcomes &sources, const std::string &why) {
    Outcomes stopped;
    {
        Lock lock(shared.mutex);
        for (const Outcomes *some : {&sources, static_cast<const Outcomes *>(&queued)})
            for (auto &outcome : *some)
                if (outcome->unfinished) outcome->fail(why), stopped.push_back(outcome);
    }
    WithoutGil unlocked;
    Lock lock(shared.mutex);
    shared.changed.wait_for(lock, TIME_TO_STOP, [&] { return have_finished(stopped); });
    std::string account;
    stopped.insert(stopped.begin(), sources.begin(), sources.end());
    for (auto &outcome : stopped) {
        if (account.empty() && outcome->error != why) account = outcome->error;
        outcome->was_raised = !outcome->error.empty();
    }
    for (auto &outcome : queued) outcome->was_raised |= outcome->error == why;
    if (account.find(why) == std::string::npos) account += (account.empty() ? "" : "\n") + why;
    return account;
}

// Has `outcome` end once the graph's risks have run. Returns false with MLX's error set, if one has
// already failed: on Metal, that may not have reached the wait.
bool follow_risks(const Graph &graph, const std::shared_ptr<Outcome> &outcome, bool have_run) {
    try {
        for (Stream stream : graph.risky) {
            if (have_run) {
                check_error(stream);
                continue;
            }
            Lock lock(shared.mutex);
            enqueue(stream, [stream, outcome] {
                std::exception_ptr error = note_earlier_error(stream, *outcome);
                Lock ending(shared.mutex);
                outcome->unfinished--;
                shared.changed.notify_all();
                if (error) std::rethrow_exception(error);
            });
            outcome->unfinished++;
        }
        return true;
    } catch (const std::exception &error) {
        PyErr_Format(PyExc_RuntimeError, "%s", error.what());
        return false;
    }
}

// A Python exception, taken out of the way.
class Raised {
public:
    Raised() {
        PyErr_Fetch(&type_, &value_, &traceback_);
        PyErr_NormalizeException(&type_, &value_, &traceback_);
        PyObject *words = PyObject_Str(value_);
        const char *bytes = words ? PyUnicode_AsUTF8AndSize(words, nullptr) : nullptr;
        text = bytes && *bytes ? bytes : "MLX raised an error";
        Py_XDECREF(words);
        PyErr_Clear();
    }
    Raised(const Raised &) = delete;
    ~Raised() {
        for (PyObject *part : {type_, value_, traceback_}) Py_XDECREF(part);
    }

    bool is(PyObject *type) const { return PyErr_GivenExceptionMatches(type_, type); }

    PyObject *again() {
        PyErr_Restore(type_, value_, traceback_);
        return type_ = value_ = traceback_ = nullptr;
    }

    std::string text;

private:
    PyObject *type_, *value_, *traceback_;
};

// `outputs` are the arrays that were asked for, and were not ready.
PyObject *after_error_of_mlx(const Graph &graph, const Sources &sources,
                             const std::shared_ptr<Outcome> &of_risks, const WeakArrays &outputs) {
    Raised raised;
    auto has_begun = [](auto &weak) {
        Array array = weak.lock();
        return !array || array->status != Status::unscheduled;
    };
    // Refusing a graph inside a transformation leaves everything as it was.
    if (raised.is(PyExc_ValueError) && raised.text.find("transformation") != std::string::npos &&
        std::none_of(graph.calls.begin(), graph.calls.end(), has_begun))
        return raised.again();
    auto says = [&](const char *words) { return raised.text.find(words) != std::string::npos; };
    // A program may try again with less memory, and needs the weights that it has loaded for that.
    bool may_be_late = raised.is(PyExc_RuntimeError) && !says("malloc]");
    // A risk spoils only what rests on it. Any other error may have spoiled all that was asked for.
    bool is_of_risk = of_risks && may_be_late && !says("[METAL]");
    {
        Lock lock(shared.mutex);
        if (of_risks && may_be_late) of_risks->fail(raised.text);
        if (!is_of_risk) sources->back()->fail(raised.text);
    }
    graph.mark(sources, of_risks);
    if (!is_of_risk) mark(outputs, sources);
    std::string account = stop_calls(*sources, raised.text);
    give_up_calls(graph, raised.text);
    return raised.is(PyExc_RuntimeError) ? raise(account) : raised.again();
}

}  // namespace

PyObject *watch(PyObject *, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!O", &PyType_Type, &array_type, &describe_thread))
        return nullptr;
    Py_INCREF(reinterpret_cast<PyObject *>(array_type));
    Py_INCREF(describe_thread);
    void *address = dlsym(RTLD_DEFAULT, "__cxa_get_globals");
    std::memcpy(&own_exceptions, &address, sizeof address);
    Py_RETURN_NONE;
}

PyObject *evaluate(PyObject *, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "evaluate takes three arguments");
    PyObject *function = arguments[0], *tree = arguments[1];
    bool waits = arguments[2] == Py_True;
    Graph graph;
    WeakArrays outputs;
    auto add = [&](const Array &array) {
        if (is_ready(array)) return;
        outputs.push_back(array);
        graph.add(array);
    };
    if (!for_each_array(tree, add)) return nullptr;
    if (outputs.empty()) Py_RETURN_NONE;
    if (std::string error = take_error(graph.sources); !error.empty()) {
        give_up_calls(graph, error);
        return raise(error);
    }

    bool is_plain = graph.calls.empty() && graph.sources.empty();
    auto outcome = is_plain ? std::make_shared<Outcome>() : new_outcome();
    if (!outcome) return nullptr;
    outcome->is_risky = graph.is_risky;
    graph.sources.push_back(outcome);
    Sources sources = std::make_shared<Outcomes>(std::move(graph.sources));
    PyObject *result;
    {
        InsideMlx watched(sources);
        result = PyObject_CallFunctionObjArgs(function, tree, nullptr);
    }
    std::shared_ptr<Outcome> of_risks;
    if (!graph.risky.empty()) {
        of_risks = std::make_shared<Outcome>();
        of_risks->thread = this_thread;
        of_risks->is_open = false, of_risks->is_risky = of_risks->is_of_risks = true;
        if (result && !follow_risks(graph, of_risks, waits)) Py_CLEAR(result);
    }
    bool is_early, has_succeeded;
    {
        Lock lock(shared.mutex);
        outcome->is_open = false;
        is_early = waits && outcome->unfinished;
        has_succeeded = have_finished(*sources) && !first_failed(*sources) &&
                        (!of_risks || of_risks->has_succeeded());
    }
    if (result && is_early) {  // Metal's watchdog has ended a wait, and its error is still to come.
        Py_CLEAR(result);
        PyErr_SetString(PyExc_RuntimeError,
                        "[METAL] MLX stopped waiting for a call, as after a GPU timeout");
    }
    if (!result) return after_error_of_mlx(graph, sources, of_risks, outputs);
    if (has_succeeded) return result;
    graph.mark(sources, of_risks);
    if (!waits) {
        tidy_queued();
        queued.push_back(outcome);
        if (of_risks) queued.push_back(of_risks);
        return result;
    }
    std::string error = take_error(*sources);
    if (error.empty()) return result;
    Py_DECREF(result);
    return raise(error);
}

PyObject *check(PyObject *, PyObject *arguments) {
    PyObject *tree;
    int waits;
    if (!PyArg_ParseTuple(arguments, "Op", &tree, &waits)) return nullptr;
    Graph graph;
    if (!for_each_array(tree, [&](const Array &array) { graph.add(array); })) return nullptr;
    if (waits) {
        WithoutGil unlocked;
        Lock lock(shared.mutex);
        shared.changed.wait(lock, [&] { return have_finished(graph.sources); });
    }
    if (std::string error = take_error(graph.sources); !error.empty()) return raise(error);
    Py_RETURN_NONE;
}

PyObject *synchronize_stream(PyObject *, PyObject *stream) {
    Stream plain = inside<Stream>(stream);
    std::string text;
    {
        WithoutGil unlocked;
        InsideMlx watched(nullptr);
        try {
            synchronize(plain);
        } catch (const std::exception &error) {
            text = error.what();
        }
    }
    if (!text.empty()) return raise(stop_calls({}, text));
    tidy_queued();
    if (std::string error = take_error(queued); !error.empty()) return raise(error);
    Py_RETURN_NONE;
}

PyObject *finish_own(PyObject *, PyObject *) {
    {
        WithoutGil unlocked;
        Lock lock(shared.mutex);
        shared.changed.wait(lock, [] { return have_finished(queued); });
    }
    queued.clear();
    Py_RETURN_NONE;
}

PyObject *finish_all(PyObject *, PyObject *) {
    {
        WithoutGil unlocked;
        Lock lock(shared.mutex);
        shared.changed.wait(lock, [] { return !shared.owed; });
    }
    Py_RETURN_NONE;
}

PyObject *has_unfinished(PyObject *, PyObject *) {
    Lock lock(shared.mutex);
    return PyBool_FromLong(shared.unfinished);
}

}  // namespace nuvec::mlx
