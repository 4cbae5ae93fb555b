"""Slow tests that repeat another with a second MPI, transport, launcher or number of ranks.

`make test` leaves them out, and `make test-all` runs them. Each entry is a part of a test's id.
"""

REPEATS = (
    "test_every_combination",
    "test_properties_on_other_rank_counts[5]",
    "test_sanitizers_find_nothing[3-",
    "test_training_gives_the_same_weights_however_it_is_launched[paradev-3]",
    "test_the_first_example[mpirun-2]",
    "test_random_kills_change_nothing",
    "test_steps_pass_a_sweep",
    "test_a_spare_is_healed_to_the_same_bits",
    "test_each_step_commits_once_from_five_ranks_down_to_two[messages]",
    "test_spares_join_between_steps_until_they_run_out[messages]",
    "test_a_spare_can_join_during_a_save[a periodic save]",
    "test_survivors_of_rank_0_carry_on_and_so_do_their_parts[messages]",
    "test_survivors_agree_when_another_dies_during_recovery[memory]",
    "test_a_stuck_rank_is_evicted[frozen]",
    "test_a_stuck_rank_is_evicted_and_its_step_tried_again[mpi-hang]",
    "test_a_kill_between_collectives_names_rank_host_op_and_signal[mpi-0]",
    "test_survivors_of_a_kill_inside_mpis_own_transfers_exit[sm]",
    "test_ctrl_c_runs_finally_blocks_on_ranks_that_wait[messages]",
    "test_ranks_killed_inside_large_transfers_are_named_and_left_behind[a follower",
    "test_remote_ranks_get_and_give_what_local_ones_do[mpich]",
    "test_collectives_give_numpys_answer_on_any_placement[abcabcabc",
    "test_collectives_give_numpys_answer_on_any_placement[abcdcbad",
    "test_a_step_commits_on_every_survivor_or_on_none[aaa-one_death",
    "test_the_grace_period_bounds_a_save[HUP]",
    "test_a_rank_that_succeeds_starts_no_timer[mpich]",
    "test_grace_runs_from_the_exception_and_ends_every_kind_of_straggler[mpich]",
    "test_recovery_forgives_a_dead_rank_and_kills_a_stopped_one[mpich]",
    "test_a_killed_ranks_shared_memory_is_still_removed_by_multiprocessing[mpich]",
    "test_a_second_ctrl_c_ends_the_job[mpich]",
    "test_term_leaves_time_to_save_even_if_repeated[mpich]",
    "test_a_rank_can_launch_a_job_of_its_own[mpich]",
    "test_rank_0_alone_reads_stdin[mpich]",
)
