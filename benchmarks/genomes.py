"""Evolves genomes with neat-python, for the DagNet's benchmark and tests."""

import configparser
import random
import tempfile
from pathlib import Path
from typing import Any

import neat

GENES = {
    f"{gene}_{setting}": value
    for gene, mean in (("weight", 0), ("bias", 0), ("response", 1))
    for setting, value in {
        "init_mean": mean,
        "init_stdev": 1 - mean,
        "max_value": 30,
        "min_value": -30,
        "mutate_power": 0.5,
        "mutate_rate": 0.5 * (1 - mean),
        "replace_rate": 0.1 * (1 - mean),
    }.items()
}
GENOME = {
    "num_inputs": 8,
    "num_hidden": 0,
    "num_outputs": 4,
    "feed_forward": True,
    "initial_connection": "full_direct",
    "activation_default": "random",
    "activation_options": "sigmoid",
    "activation_mutate_rate": 0.1,
    "aggregation_default": "random",
    "aggregation_options": "sum",
    "aggregation_mutate_rate": 0.1,
    "compatibility_disjoint_coefficient": 1,
    "compatibility_weight_coefficient": 0.5,
    "conn_add_prob": 0.9,
    "conn_delete_prob": 0.1,
    "node_add_prob": 0.4,
    "node_delete_prob": 0.05,
    "enabled_default": True,
    "enabled_mutate_rate": 0.01,
}


def configure(size: int = 20, **genome: object) -> Any:
    """A `neat.Config` for a population of `size`, with changes to the genome's settings."""
    parser = configparser.ConfigParser()
    parser.read_dict(
        {
            "NEAT": {
                "fitness_criterion": "max",
                "fitness_threshold": 0,
                "no_fitness_termination": True,
                "pop_size": size,
                "reset_on_extinction": True,
            },
            "DefaultGenome": GENES | GENOME | genome,
            "DefaultSpeciesSet": {"compatibility_threshold": 6},
            "DefaultStagnation": {"max_stagnation": 1000},
            "DefaultReproduction": {"elitism": 1, "survival_threshold": 0.3},
        }
    )
    kinds = neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config")
        with path.open("w") as file:
            parser.write(file)
        return neat.Config(neat.DefaultGenome, *kinds, str(path))


def evolve(config: Any, generations: int, seed: int = 0) -> list[Any]:
    """The last population. Fitness is the number of connections, so that networks grow."""

    def rate(genomes: list[tuple[int, Any]], _config: Any) -> None:
        for _, genome in genomes:
            genome.fitness = genome.size()[1] + random.random()

    random.seed(seed)
    population = neat.Population(config)
    population.run(rate, generations)
    return list(population.population.values())
