//! The task context, through which a future accesses its loop without naming the loop's type parameters.

pub(crate) mod budget;
pub(crate) mod current;
pub(crate) mod interface;
