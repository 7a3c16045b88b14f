//! Ports as real hosts describe them.
