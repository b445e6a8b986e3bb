//! Within one GPU, shared buffers are copied by graphs, and without them if CUDA refuses.

use clferry::{Buffer, Device, Engine, Route};

use crate::support::cuda::*;
use crate::support::*;

const LEN: usize = 2 * MIB;

fn on_one_gpu() -> (Engine, Device, Buffer<u8>) {
    let engine = Engine::builder().route(Route::CudaPeer).build().unwrap();
    let [a, b] = [0; 2].map(|_| engine.open("gpu:0").unwrap());
    (engine, a, b.alloc(LEN).unwrap())
}

/// The same bytes twice, and then other ones.
fn copy_thrice(engine: &Engine, from: &Device, y: &Buffer<u8>) -> Buffer<u8> {
    let (x, mut model) = (from.alloc(LEN).unwrap(), y.to_vec().unwrap());
    for (seed, at, to, len) in [(1, 0, 0, 4 * KIB), (2, 0, 0, 4 * KIB), (3, 7, 9, MIB + 1)] {
        let data = noise(seed, LEN);
        x.write(&data).unwrap();
        engine.copy(&x.slice(at..at + len).unwrap(), &y.slice(to..to + len).unwrap()).unwrap();
        model[to..to + len].copy_from_slice(&data[at..at + len]);
        assert_holds(y, &model);
    }
    x
}

cuda_test!(
    1,
    "",
    "clear",
    fn a_buffer_keeps_a_graph_for_each_of_eight_living_sources() {
        let (engine, a, y) = on_one_gpu();
        let mut sources = vec![copy_thrice(&engine, &a, &y)];
        let counts = || {
            ["cuGraphCreate", "cuGraphExecMemcpyNodeSetParams", "cuMemcpyDtoDAsync_v2"]
                .map(cuda_count)
        };
        for expected in [[1, 1, 0]; 7].into_iter().chain([[0, 0, 3], [1, 1, 0]]) {
            if sources.len() == 9 {
                sources.remove(0);
            }
            let before = counts();
            sources.push(copy_thrice(&engine, &a, &y));
            assert_eq!(std::array::from_fn(|i| counts()[i] - before[i]), expected);
        }
        drop((engine, a, y, sources));
        eventually("all is released", || cuda_count("live") == 0);
    }
);

cuda_test!(
    1,
    "",
    "clear",
    fn a_copy_whose_graph_is_refused_goes_without_one() {
        let (engine, a, y) = on_one_gpu();
        copy_thrice(&engine, &a, &y);
        for call in
            ["Create", "AddMemcpyNode", "InstantiateWithFlags", "ExecMemcpyNodeSetParams", "Launch"]
        {
            let fired = cuda_count("fired");
            cuda_refuse(&format!("cuGraph{call}"));
            copy_thrice(&engine, &a, &y);
            assert!(cuda_count("fired") > fired, "{call}");
        }
        drop((engine, a, y));
        eventually("all is released", || cuda_count("live") == 0);
    }
);
