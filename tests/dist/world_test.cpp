// One rank alone. Several are in ranks/, which `make test-mpi` runs.
#include "support/testing.h"

TEST_CASE("world: a program that mpirun did not start is the only rank") {
  dist::World world;
  CHECK_EQ(world.size(), 1);
  CHECK_EQ(world.rank(), 0);
  CHECK_CLOSE(values(world.sum(world.shard(tensor({1, 2, 3})))), {1, 2, 3}, 0);
  nn::Linear layer(2, 2);
  amp::Precision precision("fp64");
  CHECK_ERROR(world.join(precision, layer), "World::join", "setup");
  CHECK_ERROR(world.shard(ones({})), "rows");
  CHECK_ERROR(world.set_weight(-1), "-1");
  CHECK_ERROR(dist::World(0), "World", "communicator");
  optim::LBFGS lbfgs(layer.parameters());
  CHECK_ERROR(world.shard_optimizer(lbfgs), "LBFGS", "only SGD, Adam and AdamW");
  optim::Adam adam(layer.parameters());
  world.shard_optimizer(adam);  // which does nothing, so it still steps by itself
  adam.step();
  CHECK_EQ(adam.step_count(), 1);
  CHECK_ERROR(world.sum(arange(2)), "i64[2]");
}
