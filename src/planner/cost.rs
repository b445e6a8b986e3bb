//! What a copy costs by each route.

use smallvec::SmallVec;

use super::chunks::Chunking;
use super::route::{Ends, Route};

/// Seconds against bytes: straight lines through known points, the last one continued.
#[derive(Debug, Clone, PartialEq)]
pub struct Curve(SmallVec<[(f64, f64); 2]>);

impl Curve {
    /// A constant plus a term per byte.
    pub fn line(microseconds: f64, gb_per_s: f64) -> Self {
        let fixed = microseconds * 1e-6;
        Self([(0.0, fixed), (gb_per_s * 1e9, fixed + 1.0)].into())
    }

    /// Through measured times, given in order of size.
    pub fn through(points: &[(usize, f64)]) -> Self {
        let mut curve = SmallVec::new();
        let mut floor = 0.0f64;
        for &(bytes, seconds) in points {
            // Noise must not make a longer copy cheaper than a shorter one.
            floor = floor.max(seconds);
            if curve.is_empty() {
                curve.push((0.0, floor));
            }
            curve.push((bytes as f64, floor));
        }
        Self(curve)
    }

    pub fn seconds(&self, bytes: usize) -> f64 {
        let bytes = bytes as f64;
        let mut lines = self.0.windows(2);
        match lines.clone().find(|line| bytes <= line[1].0).or(lines.next_back()) {
            Some(&[(x0, y0), (x1, y1)]) => y0 + (y1 - y0) * (bytes - x0) / (x1 - x0),
            _ => f64::INFINITY,
        }
    }
}

/// What has been measured for an ordered pair of devices. The default is nothing.
#[derive(Debug, Clone, Default)]
pub struct Tuning {
    pub staged_chunking: Option<Chunking>,
    pub curves: Vec<(Route, Curve)>,
}

impl Tuning {
    pub fn seconds(&self, route: Route, ends: &Ends, bytes: usize) -> f64 {
        let peer = ends.peer.filter(|peer| peer.route == route);
        // Calibration uses our ordinary buffers, which need no bounce buffer and are not pinned.
        let usual =
            !(route == Route::Mapped && ends.pinned || peer.is_some_and(|peer| peer.bounce));
        match (
            self.curves.iter().find(|(known, _)| *known == route && usual),
            peer.and_then(|peer| peer.measured),
        ) {
            (Some((_, curve)), _) => curve.seconds(bytes),
            // As a share of `staged`, so that both are estimated on one scale.
            (None, Some([own, staged])) => self.seconds(Route::Staged, ends, bytes) * own / staged,
            (None, None) => built_in(route, ends).seconds(bytes),
        }
    }
}

/// Round figures for PCIe cards and CPU drivers. They need only rank the routes.
fn built_in(route: Route, ends: &Ends) -> Curve {
    let on_host = [ends.src.on_host, ends.dst.on_host];
    let (microseconds, gb_per_s) = match (route, on_host) {
        (Route::Local, [true, _]) => (20.0, 8.0),
        (Route::Local, _) => (8.0, 500.0),
        (Route::Staged, [false, false]) => (18.0, 35.0),
        (Route::Staged, [true, true]) => (40.0, 4.0),
        (Route::Staged, _) => (30.0, 7.0),
        (Route::Mapped, [true, true]) => (100.0, 12.0),
        (Route::Mapped, _) if ends.pinned => (50.0, 45.0),
        (Route::Mapped, _) => (90.0, 20.0),
        (Route::CudaPeer, _) if ends.peer.is_some_and(|peer| peer.bounce) => (100.0, 50.0),
        (Route::CudaPeer | Route::AmdPeer, _) => (15.0, 50.0),
        _ => (10.0, 45.0),
    };
    Curve::line(microseconds, gb_per_s)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_a_constant_plus_a_term_per_byte() {
        let seconds = Curve::line(10.0, 2.0).seconds(4_000_000_000);
        assert!((seconds - 2.000_01).abs() < 1e-9, "{seconds}");
    }

    #[test]
    fn a_measured_curve_interpolates_extends_and_never_falls() {
        let curve = Curve::through(&[(10, 2.0), (20, 1.0), (40, 6.0)]);
        let table = [(0, 2.0), (10, 2.0), (20, 2.0), (30, 4.0), (60, 10.0)];
        for (bytes, seconds) in table {
            assert_eq!(curve.seconds(bytes), seconds, "{bytes}");
        }
    }
}
