"""Run time, memory and numerical error, alone and against other implementations."""
