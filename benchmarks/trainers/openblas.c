// Passes MLX's matrix products to scipy-openblas32, which prefixes its symbols.

#define PARAMETERS \
  int order, int tx, int tw, int m, int n, int k, float alpha, const float *x, int ldx, \
      const float *w, int ldw, float beta, float *y, int ldy
void scipy_cblas_sgemm(PARAMETERS);

void cblas_sgemm(PARAMETERS) {
  scipy_cblas_sgemm(order, tx, tw, m, n, k, alpha, x, ldx, w, ldw, beta, y, ldy);
}
