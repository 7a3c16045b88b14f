//! A stopped rank, a short outage and a peer that computes through finalize cost only time.
