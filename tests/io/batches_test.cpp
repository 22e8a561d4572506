#include <fstream>

#include "io/scratch.h"
#include "support/testing.h"

TEST_CASE("batches: each epoch has every item once, in an order of its own") {
  io::Batches batches(10, 4);
  CHECK_EQ(batches.size(), 3);
  Tensors epochs[2];
  while (batches.epoch() < 2) {
    Tensors& taken = epochs[batches.epoch()];
    taken.push_back(batches.next());
  }
  for (const Tensors& epoch : epochs) CHECK_EQ(values(sort(concat(epoch)).values), values(arange(10)));
  CHECK_NE(values(epochs[0]), values(epochs[1]));

  io::Batches whole(10, 4, {.drop_last = true});
  for (int i = 0; i < 5; ++i) CHECK_EQ(whole.next().numel(), 4);
  CHECK_EQ(whole.epoch(), 2);
  CHECK_ERROR(io::Batches(0, 4), "Batches", "positive");
  CHECK_ERROR(io::Batches(3, 4, {.drop_last = true}), "Batches", "no batch");
}

TEST_CASE("batches: a checkpoint keeps their place") {
  const Scratch folder;
  io::Batches batches(10, 3), resumed(10, 3), other(11, 3);
  for (int i = 0; i < 6; ++i) batches.next();
  io::save_checkpoint(folder / "run", {{"batches", batches}});
  io::load_checkpoint(folder / "run", {{"batches", resumed}});
  for (int i = 0; i < 7; ++i) CHECK_EQ(values(resumed.next()), values(batches.next()));
  CHECK_ERROR(io::load_checkpoint(folder / "run", {{"batches", other}}), "10 items", "11");
}

TEST_CASE("files: safetensors in shards load through their index") {
  const Scratch folder;
  io::save(folder / "one.safetensors", {{"a", ones({2})}, {"b", zeros({1})}});
  io::save(folder / "two.safetensors", {{"c", full({1}, 3)}});
  auto load = [&](const std::string& index) {
    std::ofstream(folder / "model.safetensors.index.json") << index;
    return io::load(folder / "model.safetensors.index.json");
  };
  CHECK_EQ(values(load(R"({"weight_map": {"a": "one.safetensors", "b": "one.safetensors", "c": "two.safetensors"}})")),
           Values{1, 1, 0, 3});
  CHECK_ERROR(load(R"({"weight_map": {"c": "one.safetensors"}})"), "one.safetensors lacks \"c\"");
  CHECK_ERROR(load(R"({"weight_map": {"c": "three.safetensors"}})"), "three.safetensors");
  CHECK_ERROR(load(R"({"weight_map": {"c": "../two.safetensors"}})"), "beside the index");
  CHECK_ERROR(load(R"({"weight_map": {"c": "two.sa)"), "not valid JSON");
  CHECK_ERROR(load(R"({"model_type": "llama"})"), "weight_map");
}
