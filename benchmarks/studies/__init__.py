"""The scripts behind the manual's figures. Run one with `python -m benchmarks.studies.NAME`."""
