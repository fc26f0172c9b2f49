//! Lays a filter out as classic BPF.
//!
//! Installing a filter costs time for each instruction. This layout takes one for each listed call,
//! where seccompiler's own takes five and has only one kind of refusal.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_long,
};
use seccompiler::sock_filter;

/// `file_setattr`. The x32 calls have numbers above it too.
pub const LAST_REVIEWED: u32 = 469;
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

/// Offsets in `struct seccomp_data`.
const NR: u32 = 0;
const ARCH: u32 = 4;
const ARGS: u32 = 16;

/// Where a jump goes: to one of the answers that end the program, or a number of steps on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum To {
    Skip(usize),
    Allow,
    Refuse(i32),
    Kill,
}
use To::{Allow, Skip};
pub const NEXT: To = Skip(0);
pub const DENY: To = To::Refuse(libc::EPERM);
pub const NOT_IMPLEMENTED: To = To::Refuse(libc::ENOSYS);

#[derive(Clone, Copy)]
pub enum Op {
    Load(u32),
    And(u32),
    Jump {
        test: u32,
        value: u32,
        then: To,
        otherwise: To,
    },
}

pub enum Rule {
    Answer(To),
    /// Looks at the arguments, and always ends in an answer.
    Check(Vec<Op>),
}

/// Loads the low half of an argument, which is all that the kernel reads of those checked here.
pub fn argument(index: u32) -> Op {
    Op::Load(ARGS + 8 * index)
}

fn jump(test: u32, value: u32, then: To, otherwise: To) -> Op {
    Op::Jump {
        test,
        value,
        then,
        otherwise,
    }
}

pub fn if_equal(value: impl Into<i64>, then: To, otherwise: To) -> Op {
    jump(BPF_JEQ, value.into() as u32, then, otherwise)
}

pub fn if_any_bit(bits: i32, then: To, otherwise: To) -> Op {
    jump(BPF_JSET, bits as u32, then, otherwise)
}

/// Another architecture's call, or one that is newer than the last one reviewed, gets `ENOSYS`.
pub fn program(rules: BTreeMap<c_long, Rule>, unlisted: To) -> Vec<Op> {
    let mut ops = vec![
        Op::Load(ARCH),
        if_equal(ARCHITECTURE, NEXT, NOT_IMPLEMENTED),
        Op::Load(NR),
        jump(BPF_JGT, LAST_REVIEWED, NOT_IMPLEMENTED, NEXT),
    ];
    let rules: Vec<_> = rules.into_iter().collect();
    ops.extend(search(&rules, unlisted));
    ops
}

/// Finds a call's rule by halving. The kernel runs a new filter once for every call, so short paths
/// make it quicker to install too.
fn search(rules: &[(c_long, Rule)], unlisted: To) -> Vec<Op> {
    let mut ops = Vec::new();
    if rules.len() > 8 {
        let (low, high) = rules.split_at(rules.len() / 2);
        let below = search(low, unlisted);
        let (first_high, _) = high[0];
        ops.push(jump(
            BPF_JGT,
            first_high as u32 - 1,
            Skip(below.len()),
            NEXT,
        ));
        ops.extend(below);
        ops.extend(search(high, unlisted));
        return ops;
    }
    for (position, (call, rule)) in rules.iter().enumerate() {
        let (then, checks) = match rule {
            Rule::Answer(answer) => (*answer, &[][..]),
            Rule::Check(checks) => (NEXT, &checks[..]),
        };
        let is_last = position + 1 == rules.len();
        let otherwise = if is_last {
            unlisted
        } else {
            Skip(checks.len())
        };
        ops.push(if_equal(*call, then, otherwise));
        ops.extend(checks);
    }
    ops
}

pub fn install(ops: &[Op]) -> Result<()> {
    Ok(seccompiler::apply_filter(&assemble(ops)?)?)
}

/// Each answer becomes one instruction, after all the others.
fn assemble(ops: &[Op]) -> Result<Vec<sock_filter>> {
    let statement = |code: u32, k: u32| sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    let mut answers = Vec::new();
    let mut program = Vec::new();
    for (index, op) in ops.iter().enumerate() {
        let mut distance = |to: To| {
            let answer = match to {
                Skip(steps) => return u8::try_from(steps),
                Allow => libc::SECCOMP_RET_ALLOW,
                To::Refuse(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
                To::Kill => libc::SECCOMP_RET_KILL_PROCESS,
            };
            if !answers.contains(&answer) {
                answers.push(answer);
            }
            let answers_before = answers.iter().take_while(|other| **other != answer).count();
            u8::try_from(ops.len() - index - 1 + answers_before)
        };
        program.push(match *op {
            Op::Load(offset) => statement(BPF_LD | BPF_W | BPF_ABS, offset),
            Op::And(mask) => statement(BPF_ALU | BPF_AND, mask),
            Op::Jump {
                test,
                value,
                then,
                otherwise,
            } => sock_filter {
                jt: distance(then)?,
                jf: distance(otherwise)?,
                ..statement(BPF_JMP | test, value)
            },
        });
    }
    program.extend(answers.iter().map(|answer| statement(BPF_RET, *answer)));
    Ok(program)
}

/// What a program answers to a call. Arguments that are not given are zero.
#[cfg(test)]
pub fn answer(ops: &[Op], call: c_long, arguments: &[i32]) -> To {
    let mut at = 0;
    let mut loaded = 0;
    loop {
        match ops[at] {
            Op::Load(NR) => loaded = call as u32,
            Op::Load(ARCH) => loaded = ARCHITECTURE,
            Op::Load(offset) => {
                let argument = arguments.get((offset - ARGS) as usize / 8);
                loaded = argument.map_or(0, |value| *value as u32);
            }
            Op::And(mask) => loaded &= mask,
            Op::Jump {
                test,
                value,
                then,
                otherwise,
            } => {
                let holds = match test {
                    BPF_JEQ => loaded == value,
                    BPF_JGT => loaded > value,
                    _ => loaded & value != 0,
                };
                match if holds { then } else { otherwise } {
                    Skip(steps) => at += steps,
                    answer => return answer,
                }
            }
        }
        at += 1;
    }
}
