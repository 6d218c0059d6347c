# Written by tests/generate_stubs.py. Other releases of torch lack some of these names.
# mypy: ignore-errors
# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from torch.utils.data import (
    BatchSampler as BatchSampler, ChainDataset as ChainDataset, ConcatDataset as ConcatDataset,
    DFIterDataPipe as DFIterDataPipe, DataChunk as DataChunk, DataLoader as DataLoader,
    Dataset as Dataset, DistributedSampler as DistributedSampler, IterDataPipe as IterDataPipe,
    IterableDataset as IterableDataset, MapDataPipe as MapDataPipe, RandomSampler as RandomSampler,
    Sampler as Sampler, SequentialSampler as SequentialSampler, StackDataset as StackDataset,
    Subset as Subset, SubsetRandomSampler as SubsetRandomSampler, TensorDataset as TensorDataset,
    WeightedRandomSampler as WeightedRandomSampler, argument_validation as argument_validation,
    dataloader as dataloader, datapipes as datapipes, dataset as dataset,
    default_collate as default_collate, default_convert as default_convert,
    distributed as distributed, functional_datapipe as functional_datapipe,
    get_worker_info as get_worker_info, graph as graph, graph_settings as graph_settings,
    guaranteed_datapipes_determinism as guaranteed_datapipes_determinism,
    non_deterministic as non_deterministic, random_split as random_split,
    runtime_validation as runtime_validation,
    runtime_validation_disabled as runtime_validation_disabled, sampler as sampler
)
