# How the tests start ranks: under Open MPI's mpirun, all on this machine.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
ranks() { mpirun --oversubscribe --timeout 400 --mca btl self,vader -np "$@" </dev/null; }
