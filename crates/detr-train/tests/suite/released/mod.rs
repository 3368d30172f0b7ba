//! Programs that the documentation of release 0.1.0 shows. They must keep compiling and working.
//!
//! Only local names and comments may change here: any other edit is a breaking change, and needs an
//! upgrade step in the changelog.

mod examples;
mod front_pages;
