from foothill._transfer import redirect_cuda

redirect_cuda()
