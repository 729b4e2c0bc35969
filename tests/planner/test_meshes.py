"""The mesh that is chosen where no axis is given."""

from dataclasses import replace

from headrace.planner.meshes import _seconds, fastest_mesh
from headrace.schedule.mesh import Mesh
from tests.planner.test_search import job

LEAST_MEMORY = Mesh(16, gtp=16, ep=8, egtp=2)


def on_two_nodes(gpu, **options):
    return job(
        gpu, mesh=LEAST_MEMORY, global_batch_size=32, micro_batch_size=1, offload=False, recompute=False, **options
    )


def test_it_shards_less_where_that_fits_and_is_faster():
    roomy, tight = on_two_nodes(140), on_two_nodes(15)
    fastest = fastest_mesh(roomy)
    assert fastest.gtp * fastest.ep * fastest.egtp < 16 * 16
    assert _seconds(roomy, fastest) < 0.98 * _seconds(roomy, LEAST_MEMORY)
    assert _seconds(tight, fastest) == float("inf") > _seconds(tight, fastest_mesh(tight))


def test_given_axes_stay_and_so_does_the_leanest_mesh_where_nothing_fits():
    assert fastest_mesh(on_two_nodes(140, gtp=16, ep=8, egtp=2)) == fastest_mesh(on_two_nodes(2)) == LEAST_MEMORY


def test_the_peer_exchange_stays_in_its_domain():
    assert fastest_mesh(replace(on_two_nodes(40), mesh=replace(LEAST_MEMORY, peer=True))).ep <= 8
