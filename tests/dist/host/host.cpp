// A host that has its own ideas about MPI and threads. Usage: mpirun host SCENARIO
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mantissa.h>
#include <mpi.h>

#include <cstdio>
#include <future>

using namespace mantissa;

/// The even ranks train one weight together, and the odd ranks another.
static void train_in_halves() {
  int rank = 0;
  MPI_Comm half{};
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  dist::World world(half);
  MPI_Comm_free(&half);
  const Tensor weight = parameter(zeros({}));
  amp::Precision precision("fp32");
  world.join(precision, {weight});
  optim::SGD sgd({weight}, {.lr = 1});
  precision.step(sgd, [&] { return -weight * rank; });
  if (rank == 1) std::printf("%d ranks have the mean %g\n", world.size(), weight.item());
}

static void play(const std::string& scenario) {
  if (scenario == "early") const dist::World world(MPI_COMM_WORLD);
  if (scenario == "miscounted") setenv("OMPI_COMM_WORLD_SIZE", "3", 1);
  if (scenario == "threads" || scenario == "miscounted") {  // the thread that made the World is gone before its end
    const auto world = std::async(std::launch::async, [] { return std::make_unique<dist::World>(); }).get();
    return void(std::printf("the sum is %g\n", world->sum(ones({})).item()));
  }
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, scenario == "single" ? MPI_THREAD_SINGLE : MPI_THREAD_FUNNELED, &level);
  set_num_threads(2);
  if (scenario == "null") const dist::World world(MPI_COMM_NULL);
  if (scenario == "funneled") {
    const dist::World world;
    std::async(std::launch::async, [&] { world.sum(ones({})); }).get();
  }
  train_in_halves();
  MPI_Finalize();
}

int main(int argc, char** argv) {
  try {
    play(argc > 1 ? argv[1] : "");
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
