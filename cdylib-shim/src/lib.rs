//! The exported libc names.
