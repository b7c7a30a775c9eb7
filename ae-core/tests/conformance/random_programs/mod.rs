//! Runs random programs against a reference model of the loop, and shrinks a program that fails.
//!
//! A program is one list of steps. The top level executes them in order, and each callback executes
//! the steps up to the next `Return`, so any step can run at any nesting depth. `ci/soak` runs more
//! cases.

mod model;

use std::cell::Cell;

use proptest::prelude::*;

use crate::support::*;
use model::Model;

/// The `usize` of a step that operates on a file or timer is its age: 0 selects the most recently
/// created one. Closed files and deleted timers can be selected too. Delays are in milliseconds.
#[derive(Clone, Copy, Debug)]
enum Step {
    OpenFile { mask: Mask, is_readable: bool },
    AddHandler(usize, Mask),
    SetMask(usize, Mask),
    DeleteMask(usize, Mask),
    CloseFile(usize),
    SendByte(usize),
    DrainInput(usize),
    ResizeSet(usize),
    CreateTimer { delay: u64, rearm: Rearm },
    ResetTimer(usize, u64),
    DeleteTimer(usize),
    AdvanceTime(u64),
    RunIteration { flags: Flags, should_catch: bool },
    Panic,
    Return,
}

fn any_step() -> impl Strategy<Value = Step> {
    let any_mask = || (0..8u8).prop_map(Mask::from_bits_retain);
    let any_age = || 0..8usize;
    let any_delay = || 0..6u64;
    let any_rearm = prop_oneof![
        Just(Rearm::NoMore),
        any_delay().prop_map(|delay| Rearm::After(ms(delay))),
        any_delay().prop_map(|delay| Rearm::Every(ms(delay))),
    ];
    let any_flags = prop::sample::select(vec![
        Flags::ALL_EVENTS,
        Flags::ALL_EVENTS,
        Flags::FILE_EVENTS,
        Flags::TIME_EVENTS,
    ]);

    prop_oneof![
        4 => (any_mask(), any::<bool>())
            .prop_map(|(mask, is_readable)| Step::OpenFile { mask, is_readable }),
        3 => (any_age(), any_mask()).prop_map(|(age, mask)| Step::AddHandler(age, mask)),
        3 => (any_age(), any_mask()).prop_map(|(age, mask)| Step::SetMask(age, mask)),
        2 => (any_age(), any_mask()).prop_map(|(age, mask)| Step::DeleteMask(age, mask)),
        5 => any_age().prop_map(Step::CloseFile),
        2 => any_age().prop_map(Step::SendByte),
        2 => any_age().prop_map(Step::DrainInput),
        1 => prop_oneof![0..40usize, Just(200)].prop_map(Step::ResizeSet),
        3 => (any_delay(), any_rearm).prop_map(|(delay, rearm)| Step::CreateTimer { delay, rearm }),
        3 => (any_age(), any_delay()).prop_map(|(age, delay)| Step::ResetTimer(age, delay)),
        3 => any_age().prop_map(Step::DeleteTimer),
        3 => any_delay().prop_map(Step::AdvanceTime),
        6 => (any_flags, any::<bool>())
            .prop_map(|(flags, should_catch)| Step::RunIteration { flags, should_catch }),
        1 => Just(Step::Panic),
        20 => Just(Step::Return),
    ]
}

fn random_programs_match_model() {
    let total_operation_count = Cell::new(0);
    let total_callback_count = Cell::new(0);
    let any_program = prop::collection::vec(any_step(), 1..400);

    let result = create_seeded_runner(64).run(&any_program, |steps| {
        let operation_count = steps.iter().filter(|step| !matches!(step, Step::Return)).count();
        total_operation_count.update(|total| total + operation_count);
        let callback_count = Model::check_program(steps);
        total_callback_count.update(|total| total + callback_count);
        Ok(())
    });
    result.unwrap();

    let operation_count = total_operation_count.get();
    let callback_count = total_callback_count.get();
    assert!(
        callback_count > operation_count / 10,
        "the programs ran only {callback_count} callbacks in {operation_count} operations"
    );
    eprintln!("{}: {operation_count} operations, {callback_count} callbacks", get_backend_name());
}

on_every_backend!(random_programs_match_model);
