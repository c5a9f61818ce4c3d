"""The control loop's backend for one machine: engines as child processes, in place of pods."""
