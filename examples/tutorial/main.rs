//! The toy VM of `docs/tutorial.md`. Each step is a file, which adds to the steps before it.
//!
//! ```text
//! cargo run --example tutorial
//! cargo test --example tutorial
//! ```

mod frame;
mod step1_lookup;
mod step2_redefine;
mod step3_compile;
mod step4_property;
mod step5_threads;
mod step6_collector;
mod vm;

use picache::{Engine, Error};

fn main() -> Result<(), Error> {
    step1_lookup::run()?;
    step2_redefine::run()?;
    if let Err(why) = Engine::new()?.patching() {
        println!("The other steps need machine code: {why}");
        return Ok(());
    }
    step3_compile::run()?;
    step4_property::run()?;
    step5_threads::run()?;
    step6_collector::run()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_a_lookup() -> Result<(), Error> {
        step1_lookup::run()
    }

    #[test]
    fn redefine_a_method() -> Result<(), Error> {
        step2_redefine::run()
    }

    #[test]
    #[cfg_attr(not(machine_code), ignore = "it needs machine code")]
    fn compile_a_call() -> Result<(), Error> {
        step3_compile::run()
    }

    #[test]
    #[cfg_attr(not(machine_code), ignore = "it needs machine code")]
    fn add_a_property() -> Result<(), Error> {
        step4_property::run()
    }

    #[test]
    #[cfg_attr(not(machine_code), ignore = "it needs machine code")]
    fn add_a_thread_and_reclaim() -> Result<(), Error> {
        step5_threads::run()
    }

    #[test]
    #[cfg_attr(not(machine_code), ignore = "it needs machine code")]
    fn add_a_collector() -> Result<(), Error> {
        step6_collector::run()
    }
}
