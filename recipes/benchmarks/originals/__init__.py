"""How each folder of the benchmarks' data is made from its public original. build_data.py is the command."""
