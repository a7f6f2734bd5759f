//! Runs the `lox` binary as a user would.

mod command_line;
mod expectations;
mod limits;
mod run;
