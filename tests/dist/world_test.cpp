// One rank alone. Several are in ranks.cpp, which `make test-mpi` runs.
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
  CHECK_ERROR(world.sum(arange(2)), "i64[2]");
}
