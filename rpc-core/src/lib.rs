//! Internals of coverb.
