//! Jobs on the software adapter's profile of each family of adapters.
