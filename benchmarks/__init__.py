"""Times jaxflash beside other attention kernels. Run `python -m benchmarks --help`."""
