/* PMIx's headers include this. The glue keeps to calls that are the same in every version. */
