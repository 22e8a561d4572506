#include <cstdio>

double train();

int main() { std::printf("slope %.2f\n", train()); }
