// Submits calls to the launcher, and records them for replay.
#include <utility>

#include "python/module.h"
#include "python/profile.h"

namespace vbp {
namespace {

// A recorded list of calls. They hold raw addresses, and Python keeps that memory alive.
class Graph {
 public:
  static inline thread_local Graph* recording = nullptr;

  void record(nb::callable function) {
    require(recording == nullptr, "a graph must not be recorded inside another");
    const Recording own(this);
    function();
  }

  void add(std::span<const Call> calls, const Check& check) {
    calls_.insert(calls_.end(), calls.begin(), calls.end());
    if (check) checks_.push_back(check);
  }

  // Runs a Python function now, without recording its calls, and again at this point of each
  // replay.
  void call_between(nb::callable function) {
    pauses_.emplace_back(calls_.size(), function);
    const Recording none(nullptr);
    function();
  }

  void replay() const { run_all(nullptr); }

  // Replays the graph, and returns each call's kind, cost, and elapsed and busy seconds.
  nb::list profile() const {
    std::vector<CallTimes> times(calls_.size());
    run_all(times.data());
    nb::list rows;
    for (size_t i = 0; i < calls_.size(); ++i) {
      const Cost cost = cost_of(calls_[i]);
      rows.append(nb::make_tuple(kind_of(calls_[i]).c_str(), cost.bytes, cost.products,
                                 cost.product_type, times[i].elapsed / 1e9, times[i].busy / 1e9));
    }
    return rows;
  }

 private:
  struct Recording {
    explicit Recording(Graph* graph) : before(std::exchange(recording, graph)) {}
    ~Recording() { recording = before; }
    Graph* before;
  };

  void run_all(CallTimes* times) const {
    for (const Check& check : checks_) check();
    size_t done = 0;
    for (const auto& [end, function] : pauses_) {
      run(std::exchange(done, end), end, times);
      function();
    }
    run(done, calls_.size(), times);
  }

  void run(size_t begin, size_t end, CallTimes* times) const {
    nb::gil_scoped_release unlocked;
    launch(isa_, std::span(calls_).subspan(begin, end - begin), times ? times + begin : nullptr);
  }

  const Isa& isa_ = active_isa();
  std::vector<Call> calls_;
  std::vector<Check> checks_;
  std::vector<std::pair<size_t, nb::callable>> pauses_;
};

}  // namespace

void submit(std::span<const Call> calls, const Check& check) {
  if (check) check();
  if (Graph::recording) Graph::recording->add(calls, check);
  const Isa& isa = active_isa();
  nb::gil_scoped_release unlocked;
  launch(isa, calls);
}

void bind_graph(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(nb::init())
      .def("record", &Graph::record)
      .def("call_between", &Graph::call_between)
      .def("replay", &Graph::replay)
      .def("profile", &Graph::profile);
}

}  // namespace vbp
