//! The caller's kernels take their place in the order.

use clferry::{Buffer, Error, Kernel, KernelArg, Route, Transfer};

use crate::support::*;

const STEP: &str = "kernel void step_on(global uchar *v, uint k) { v[get_global_id(0)] = v[get_global_id(0)] * 3 + k; }";

fn step(kernel: &Kernel, buffer: &Buffer<u8>, term: u32) -> Transfer {
    // SAFETY: the kernel updates each element of the buffer.
    unsafe { kernel.launch(&[KernelArg::update(buffer), KernelArg::value(term)], &[buffer.len()]) }
        .unwrap()
}

#[test]
fn kernels_and_copies_alternate_with_no_waits_and_no_race() {
    for (_, engine, a, b) in each_route(&clferry::Engine::builder()) {
        // Oclgrind interprets each work-item.
        let len =
            if [&a, &b].iter().any(|d| d.info().platform == "Oclgrind") { KIB } else { 2 * MIB };
        let mut model = noise(1, len);
        let (x, y) = (a.upload(&model).unwrap(), b.alloc(len).unwrap());
        let [on_a, on_b] = [&a, &b].map(|device| device.build_kernel(STEP, "step_on").unwrap());
        for round in 0..20 {
            step(&on_a, &x, 2 * round);
            engine.copy(&x, &y).unwrap();
            step(&on_b, &y, 2 * round + 1);
            engine.copy(&y, &x).unwrap();
        }
        for term in 0..40 {
            model.iter_mut().for_each(|byte| *byte = byte.wrapping_mul(3).wrapping_add(term));
        }
        assert_holds(&x, &model);
    }
}

#[test]
fn a_kernel_waits_for_its_own_inputs_only_and_never_blocks_the_caller() {
    let (engine, a, _) = setup();
    let kernel = a.build_kernel(STEP, "step_on").unwrap();
    let (x, y) = (a.alloc(4).unwrap(), a.upload(&[1u8; 4]).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[2; 4]);
    let (held, free) = (step(&kernel, &x, 1), step(&kernel, &y, 1));
    assert_eq!(free.wait_timeout(DEADLINE).unwrap().unwrap().route, Route::Kernel);
    assert!(held.try_wait().is_none());
    gate.open();
    assert_holds(&x, &[7; 4]);
    assert_holds(&y, &[4; 4]);
}

#[test]
fn a_closure_that_fails_or_panics_fails_its_transfer_and_nothing_else() {
    let (_engine, a, b) = setup();
    let x = a.alloc::<u8>(4).unwrap();
    // SAFETY: the closures enqueue nothing.
    let (refused, failed, panicked) = unsafe {
        (
            b.enqueue(&[&x], &[], |_| Ok(())),
            a.enqueue(&[], &[&x], |_| Err("no kernel today".into())).unwrap(),
            a.enqueue(&[], &[], |_| panic!("out of ideas")).unwrap(),
        )
    };
    assert!(matches!(refused, Err(Error::Invalid(_))));
    assert!(
        matches!(failed.wait(), Err(Error::Closure(error)) if error.to_string() == "no kernel today")
    );
    assert!(matches!(panicked.wait(), Err(Error::Panic(text)) if text == "out of ideas"));
    assert!(matches!(x.to_vec(), Err(Error::Damaged { .. })));
    x.write(&[1; 4]).unwrap();
    step(&a.build_kernel(STEP, "step_on").unwrap(), &x, 0);
    assert_holds(&x, &[3; 4]);
}

#[test]
fn a_closure_can_submit_another() {
    let (_engine, a, _) = setup();
    let (kernel, x) = (a.build_kernel(STEP, "step_on").unwrap(), a.upload(&[1u8]).unwrap());
    let target = x.clone();
    let submit = move |_| {
        step(&kernel, &target, 2);
        Ok(())
    };
    // SAFETY: the closure enqueues nothing itself.
    unsafe { a.enqueue(&[], &[], submit) }.unwrap().wait().unwrap();
    assert_holds(&x, &[5]);
}

#[test]
fn a_kernel_that_cannot_be_built_or_launched_is_refused_in_words() {
    let (_engine, a, b) = setup();
    let refusal = |source, name| a.build_kernel(source, name).unwrap_err().to_string();
    assert!(
        refusal("kernel void broken() { no_such_variable = 1; }", "broken")
            .contains("no_such_variable")
    );
    assert!(refusal(STEP, "other").contains("no kernel named \"other\""));

    let (kernel, x, y) = (
        a.build_kernel(STEP, "step_on").unwrap(),
        a.upload(&[1u8]).unwrap(),
        b.upload(&[1u8]).unwrap(),
    );
    let launch = |args: &[_], range: &[usize]| {
        // SAFETY: no launch runs a work-item.
        unsafe { kernel.launch(args, range) }.and_then(|run| run.wait())
    };
    let args = |buffer| [KernelArg::update(buffer), KernelArg::value(0u32)];
    for (outcome, words) in [
        (launch(&args(&x)[..1], &[1]), "2 arguments was given 1"),
        (launch(&args(&x), &[]), "dimensions"),
        (launch(&args(&y), &[1]), "another context"),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(words), "{words}");
    }
    launch(&args(&x), &[0]).unwrap();
    assert_holds(&x, &[1]);
}
