//! A REPL whose functions are redefined while another thread runs them.
//!
//! Each line defines a function of `x`, in reverse Polish notation. A word is a number, `x`, one of
//! `+ - *`, or an earlier function. A second thread calls `main` with 10 over and over, and after each
//! line the REPL prints what that thread now gets:
//!
//! ```text
//! $ cargo run -p picache-cranelift --example repl
//! square = x x *
//! main = x square 1 +
//! main(10) is 101
//! square = x x x * *
//! main(10) is 1001
//! ```

use std::collections::HashMap;
use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, InstBuilder, Signature};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use picache_cranelift::{JITBuilder, JITModule};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Function = extern "C" fn(i64) -> i64;

struct Repl {
    module: JITModule,
    signature: Signature,
    functions: HashMap<String, FuncId>,
    /// The way to ask the second thread for its next result, once there is a `main`.
    questions: Option<Sender<Sender<i64>>>,
}

impl Repl {
    fn new() -> Result<Repl> {
        let module = JITModule::new(JITBuilder::new(default_libcall_names())?);
        let mut signature = module.make_signature();
        signature.params.push(AbiParam::new(I64));
        signature.returns.push(AbiParam::new(I64));
        Ok(Repl { module, signature, functions: HashMap::new(), questions: None })
    }

    /// Defines or redefines a function. Returns what the second thread then gets, if it is running.
    fn enter(&mut self, line: &str) -> Result<Option<i64>> {
        let (name, words) = line.split_once('=').ok_or("expected `name = words`")?;
        let name = name.trim();
        let old = self.functions.get(name).copied();
        let mut context = self.translate(words, old)?;

        let id = self.module.declare_function(name, Linkage::Local, &self.signature)?;
        if old.is_some() {
            self.module.prepare_for_function_redefine(id)?;
        }
        self.module.define_function(id, &mut context)?;
        self.module.finalize_definitions()?;
        self.functions.insert(name.to_owned(), id);

        if name == "main" && old.is_none() {
            // SAFETY: every function has this signature, and none is ever freed.
            let main: Function =
                unsafe { std::mem::transmute(self.module.get_finalized_function(id)) };
            let (questions, received) = mpsc::channel();
            thread::spawn(move || keep_calling(main, received));
            self.questions = Some(questions);
        }

        let epoch = self.module.epoch()?;
        let result = self.ask()?;
        // SAFETY: the second thread has answered since the epoch, which it does between two calls.
        unsafe { self.module.reclaim(epoch) }?;
        Ok(result)
    }

    /// Waits until any second thread has made one more call, and returns its result.
    fn ask(&self) -> Result<Option<i64>> {
        let Some(questions) = &self.questions else { return Ok(None) };
        let (reply, answer) = mpsc::channel();
        questions.send(reply)?;
        Ok(Some(answer.recv()?))
    }

    /// The IR for `words`, which are to replace the function `old` if there is one.
    fn translate(
        &mut self,
        words: &str,
        old: Option<FuncId>,
    ) -> Result<cranelift_codegen::Context> {
        let mut context = self.module.make_context();
        context.func.signature = self.signature.clone();
        let mut scratch = FunctionBuilderContext::new();
        let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
        let block = builder.create_block();
        builder.append_block_params_for_function_params(block);
        builder.switch_to_block(block);

        let mut stack = Vec::new();
        for word in words.split_whitespace() {
            let mut pop = || stack.pop().ok_or(format!("`{word}` lacks an operand"));
            let value = match word {
                "x" => builder.block_params(block)[0],
                "+" => builder.ins().iadd(pop()?, pop()?),
                "*" => builder.ins().imul(pop()?, pop()?),
                "-" => {
                    let right = pop()?;
                    builder.ins().isub(pop()?, right)
                }
                _ if word.starts_with(|first: char| first.is_ascii_digit()) => {
                    builder.ins().iconst(I64, word.parse::<i64>()?)
                }
                _ => {
                    // With no conditionals, a function that came to call itself would never end.
                    let is_earlier = |id: &&FuncId| old.is_none_or(|old| **id < old);
                    let callee = self.functions.get(word).filter(is_earlier);
                    let callee = callee.ok_or(format!("{word:?} is not an earlier function"))?;
                    let callee = self.module.declare_func_in_func(*callee, builder.func);
                    let call = builder.ins().call(callee, &[pop()?]);
                    builder.inst_results(call)[0]
                }
            };
            stack.push(value);
        }
        if stack.len() != 1 {
            return Err(format!("the words leave {} values, not one", stack.len()).into());
        }
        builder.ins().return_(&stack);
        builder.seal_all_blocks();
        builder.finalize(self.module.target_config());
        Ok(context)
    }
}

/// Calls `main` until the REPL ends. It has had only this one pointer, whatever is redefined.
fn keep_calling(main: Function, questions: Receiver<Sender<i64>>) {
    loop {
        match questions.try_recv() {
            Ok(reply) => _ = reply.send(main(10)),
            Err(TryRecvError::Empty) => _ = main(10),
            Err(TryRecvError::Disconnected) => return,
        }
    }
}

fn run(input: impl BufRead, mut output: impl Write) -> Result<()> {
    let mut repl = Repl::new()?;
    for line in input.lines() {
        match repl.enter(&line?) {
            Ok(Some(result)) => writeln!(output, "main(10) is {result}")?,
            Ok(None) => {}
            Err(error) => writeln!(output, "error: {error}")?,
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    run(io::stdin().lock(), io::stdout())
}

#[test]
#[cfg(any(target_os = "linux", all(windows, target_arch = "x86_64")))]
fn the_second_thread_follows_each_redefinition() {
    let input = "square = x x *\nmain = x square 1 +\nsquare = x x x * *\nsquare = x main\nmain = +\n\
                 main = 7 x square -";
    let mut output = Vec::new();
    run(input.as_bytes(), &mut output).unwrap();
    let expected = "main(10) is 101\nmain(10) is 1001\nerror: \"main\" is not an earlier function\n\
                    error: `+` lacks an operand\nmain(10) is -993\n";
    assert_eq!(String::from_utf8(output).unwrap(), expected);
}
