//! Adopting handles from Rust, whichever crate made them.

use std::ptr::null_mut;

use clferry::{Engine, Error, RawEnd, Route};

use crate::support::app::*;
use crate::support::*;

#[test]
fn handles_of_opencl3_and_ocl_copy_to_each_other() {
    use opencl3::memory::ClMem;
    let (engine, data, [first, second]) = (Engine::new().unwrap(), noise(1, MIB), raw_devices());
    let context =
        opencl3::context::Context::from_device(&opencl3::device::Device::new(first)).unwrap();
    let queue = opencl3::command_queue::CommandQueue::create_default(&context, 0).unwrap();
    let mut x =
        unsafe { opencl3::memory::Buffer::<u8>::create(&context, 0, MIB, null_mut()) }.unwrap();
    let _writing = unsafe { queue.enqueue_write_buffer(&mut x, 0, 0, &data, &[]) }.unwrap();

    let device = ocl::Device::from(unsafe { ocl::core::DeviceId::from_raw(second) });
    let platform = opencl3::device::Device::new(second).platform().unwrap();
    let platform = ocl::Platform::new(unsafe { ocl::core::PlatformId::from_raw(platform) });
    let other = ocl::Context::builder().platform(platform).devices(device).build().unwrap();
    let other = ocl::Queue::new(&other, device, None).unwrap();
    let y = ocl::Buffer::<u8>::builder().queue(other.clone()).len(MIB).build().unwrap();

    let src = RawEnd { queue: queue.get(), mem: x.get(), offset: 0 };
    let dst = RawEnd { queue: other.as_ptr(), mem: y.as_ptr(), offset: 0 };
    let enqueued = unsafe { engine.enqueue_copy_raw(src, dst, MIB, &[]) }.unwrap();
    let mut found = vec![0; MIB];
    y.read(&mut found).enq().unwrap();
    assert_same(&found, &data);
    assert_eq!(
        (enqueued.transfer.wait().unwrap().bytes, enqueued.transfer.bytes_done()),
        (MIB, MIB)
    );
    opencl3::event::Event::new(enqueued.into_event()).wait().unwrap();
}

#[test]
fn a_context_of_several_devices_copies_between_them_and_within_one_buffer() {
    let [first, second] = raw_devices();
    let platforms = selectors().map(|selector| &clferry::find(&selector).unwrap().platform);
    // With one device, or two platforms, the most that a context can hold is one.
    let members = if first != second && platforms[0] == platforms[1] {
        vec![first, second]
    } else {
        vec![first]
    };
    let a = AppContext::new(&members, 0);
    let b = a.sibling(members[members.len() - 1]);
    let (ferry, mut model) = (Ferry::new(&[]), noise(2, 12 * MIB));
    let (x, y) = (a.buffer(0, &model), b.buffer(0, &vec![0; model.len()]));
    assert_eq!(ferry.copy((&a, &x, 0), (&b, &x, 6 * MIB), 5 * MIB), 0);
    assert_eq!(ferry.copy((&a, &x, 0), (&b, &y, 0), model.len()), 0);
    model.copy_within(..5 * MIB, 6 * MIB);
    assert_same(&b.read(&y, model.len()), &model);
}

#[test]
fn two_adoptions_of_one_buffer_and_our_own_raw_handle_share_one_order() {
    let ((engine, own, _), [context, _]) = (setup(), app_contexts(0));
    let queue = unsafe { engine.adopt_queue(context.queue.0) }.unwrap();
    let (mem, ours) = (context.buffer(0, &[0; 8 * KIB]), own.alloc::<u8>(4 * KIB).unwrap());
    let part = mem.part(4 * KIB, 4 * KIB);
    let [whole, half] =
        [&mem, &part].map(|mem| unsafe { queue.device().adopt_buffer::<u8>(mem.0) }.unwrap());
    let same = unsafe { engine.adopt_device(own.raw_context(), own.raw_device()) }.unwrap();
    let again = unsafe { same.adopt_buffer::<u8>(ours.raw()) }.unwrap();
    assert!(same == own && whole.raw() == mem.0 && half.len() == 4 * KIB);

    let gate = Gate::before_writing(&engine, &whole, &[9; 8 * KIB]);
    engine.copy(&half, &again).unwrap();
    let last = engine.copy(&ours, &own.alloc(4 * KIB).unwrap()).unwrap();
    assert!(last.wait_timeout(std::time::Duration::from_millis(50)).is_none());
    gate.open();
    assert_holds(&ours, &[9; 4 * KIB]);
    assert!(matches!(
        unsafe { own.adopt_buffer::<u8>(mem.0) },
        Err(Error::BadHandle { code: -34, .. })
    ));
    assert!(matches!(
        unsafe { engine.adopt_device(context.context.0, null_mut()) },
        Err(Error::BadHandle { code: -33, .. })
    ));
}

#[test]
fn a_cancelled_enqueued_copy_still_opens_the_queues() {
    let (engine, [a, b]) = (Engine::new().unwrap(), app_contexts(0));
    let (x, y, gate) = (a.buffer(0, &[1; 4]), b.buffer(0, &[2; 4]), a.user_event());
    let [src, dst] = [(&a, &x), (&b, &y)].map(|(context, mem)| RawEnd {
        queue: context.queue.0,
        mem: mem.0,
        offset: 0,
    });
    let enqueued = unsafe { engine.enqueue_copy_raw(src, dst, 4, &[gate.0]) }.unwrap();
    enqueued.transfer.cancel();
    assert!(matches!(enqueued.transfer.wait(), Err(Error::Cancelled)));
    assert_eq!(b.read(&y, 4), [2; 4]);
    gate.set(0);
}

crate::layered_test!(
    "",
    fn svm_is_copied_both_ways_and_never_mapped() {
        use opencl3::memory::{svm_alloc, svm_free};
        let timeout = std::time::Duration::from_millis(500);
        let (engine, a, b) = setup_with(Engine::builder().timeout(Some(timeout)));
        let data = noise(3, 8 * MIB);
        let start = unsafe { svm_alloc(a.raw_context(), 1, data.len(), 0) }.unwrap().cast::<u8>();
        let (x, y) = (b.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        let svm = unsafe { a.adopt_svm(start, data.len()) }.unwrap();
        // The app may free the pointer once a transfer has ended, so a stall must not end one.
        layer::tell("fail clEnqueueMapBuffer device=0; hold clEnqueueWriteBuffer nth=1");
        assert!(engine.copy(&x, &svm).unwrap().wait_timeout(2 * timeout).is_none());
        layer::tell("release");
        assert_ne!(engine.copy(&svm, &y).unwrap().wait().unwrap().route, Route::Local);
        assert_holds(&y, &data);
        // On PoCL's CPU the pointer itself shows the bytes.
        assert_same(unsafe { std::slice::from_raw_parts(start, data.len()) }, &data);
        drop(svm);
        unsafe { svm_free(a.raw_context(), start.cast()) }.unwrap();
    }
);
