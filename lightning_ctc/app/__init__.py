"""The command line. Its flags and the files that it writes are public; its Python names are not."""
